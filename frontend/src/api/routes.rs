//! The routes that the front end itself handles.

use super::admin_rows::RowFormat;
use super::{RouteKind, RouteTable, admin, descriptions, lite, publish, requests, traffic};
use crate::config::Port;

#[rustfmt::skip]
pub(super) fn add_all(routes: &mut RouteTable) {
    use {Port::*, RouteKind::*};
    routes.add(Traffic, "POST",   "/events/publish",            EventOrBatch, publish::publish).lenient();
    routes.add(Traffic, "POST",   "/events/publish-batch",      Batch,        publish::publish_batch).lenient();
    routes.add(Traffic, "POST",   "/events/subscribe",          Control,      |call| call.control(requests::subscribe)).lenient();
    routes.add(Traffic, "POST",   "/events/unsubscribe",        Control,      |call| call.control(requests::unsubscribe)).lenient();
    routes.add(Traffic, "GET",    "/events/poll",               Poll,         traffic::poll).lenient();
    routes.add(Traffic, "GET",    "/events/stream",             Stream,       traffic::stream).lenient();
    routes.add(Traffic, "POST",   "/events/ack",                Control,      |call| call.control(requests::ack)).lenient();
    routes.add(Traffic, "POST",   "/events/nack",               Control,      |call| call.control(requests::nack));
    routes.add(Traffic, "POST",   "/events/extend",             Control,      |call| call.control(requests::extend));
    routes.add(Traffic, "POST",   "/events/request",            Event,        traffic::request).lenient();
    routes.add(Traffic, "POST",   "/events/reply",              Envelope,     traffic::reply).lenient();
    routes.add(Traffic, "GET",    "/feed",                      Stream,       traffic::feed);
    routes.add(Traffic, "GET",    "/snapshot",                  Read,         traffic::snapshot);
    routes.add(Traffic, "GET",    "/ws",                        Stream,       traffic::multiplex);
    routes.add(Traffic, "GET",    "/native",                    Stream,       traffic::native);
    routes.add(Traffic, "POST",   "/events/lite/create",        Control,      lite::create).lenient();
    routes.add(Traffic, "POST",   "/events/lite/publish",       Event,        lite::publish).lenient();
    routes.add(Traffic, "POST",   "/events/lite/publish-bytes", Event,        lite::publish_frame).lenient();
    routes.add(Traffic, "GET",    "/events/lite/poll",          Poll,         |call| lite::poll(call, false)).lenient();
    routes.add(Traffic, "GET",    "/events/lite/poll-bytes",    Poll,         |call| lite::poll(call, true)).lenient();
    routes.add(Traffic, "GET",    "/asyncapi.json",             Read,         descriptions::async_api);
    routes.add(Traffic, "GET",    "/openapi.json",              Read,         descriptions::open_api);
    routes.add(A2a,     "GET",    "/openapi.json",              Read,         descriptions::open_api);
    routes.add(Admin,   "GET",    "/openapi.json",              Read,         descriptions::open_api);
    routes.add(Admin,   "PUT",    "/admin/cluster/rules",       Command,      |call| admin::share_rules(call.body));
    routes.add(Admin,   "GET",    "/admin/connections",         Read,         |call| admin::list_connections(&call.query));
    routes.add(Admin,   "GET",    "/admin/topics",              Read,         |call| admin::list(&call.query, RowFormat::Topics));
    routes.add(Admin,   "DELETE", "/admin/topics",              Command,      |call| call.command(admin::delete_topic));
    routes.add(Admin,   "GET",    "/admin/topic",               Read,         |call| admin::list(&call.query, RowFormat::Topic));
    routes.add(Admin,   "GET",    "/admin/subscriptions",       Read,         |call| admin::list(&call.query, RowFormat::Subscriptions));
    routes.add(Admin,   "POST",   "/admin/subscriptions/seek",  Command,      |call| call.command(admin::seek));
    routes.add(Admin,   "GET",    "/admin/groups",              Read,         |call| admin::list(&call.query, RowFormat::Groups));
    routes.add(Admin,   "DELETE", "/admin/groups",              Command,      |call| call.command(admin::remove_group));
    routes.add(Admin,   "GET",    "/admin/offsets",             Read,         |call| admin::list(&call.query, RowFormat::Offsets));
    routes.add(Admin,   "GET",    "/admin/clients",             Read,         |call| admin::list(&call.query, RowFormat::Clients));
    routes.add(Admin,   "POST",   "/admin/client/reject",       Command,      |call| call.command(admin::reject_client));
    routes.add(Admin,   "GET",    "/admin/dlq/browse",          Read,         |call| admin::browse_dead_letters(&call.query));
    routes.add(Admin,   "POST",   "/admin/dlq/replay",          Command,      |call| call.command(admin::replay_dead_letters));
    routes.add(Admin,   "GET",    "/admin/ratelimit",           Read,         |call| admin::list(&call.query, RowFormat::RateLimits));
    routes.add(Admin,   "PUT",    "/admin/ratelimit",           Command,      |call| call.command(admin::set_limit));
    routes.add(Admin,   "POST",   "/admin/ratelimit",           Command,      |call| call.command(admin::set_limit));
    routes.add(Admin,   "DELETE", "/admin/ratelimit",           Command,      |call| call.command(admin::remove_limit));
    routes.add(Admin,   "GET",    "/admin/tail",                Stream,       traffic::tail);
    routes.add(Admin,   "POST",   "/admin/publish",             Event,        publish::publish);
}
