//! Gathers all HTTP routes: the front end's, the server's own pages, and those of the gateway's services.

use std::sync::Arc;

use millrace_agents::{A2aService, AgentService};
use millrace_compat_eventmesh::{ConnectorService, LegacyService};
use millrace_frontend::{Port, Response, RouteKind, RouteTable};
use millrace_gateway::Services;

use crate::monitoring::status;
use crate::pages::{self, BOARD, CLIENT, CONSOLE};
use crate::state::ServerState;

/// Returns the table for the shards, and the services for the gateway.
pub(crate) fn all(state: &Arc<ServerState>) -> (RouteTable, Services) {
    let (mut routes, mut services) = (RouteTable::default(), Services::default());
    add_pages(&mut routes, state);
    services.add::<AgentService>(&mut routes);
    services.add::<LegacyService>(&mut routes);
    services.add::<ConnectorService>(&mut routes);
    services.add::<A2aService>(&mut routes);
    (routes, services)
}

#[rustfmt::skip]
fn add_pages(routes: &mut RouteTable, state: &Arc<ServerState>) {
    use {Port::*, RouteKind::*};
    let report = |render: fn(&ServerState) -> Response| {
        let state = Arc::clone(state);
        move |_: &str| Ok(render(&state))
    };
    let (is_on, console) = (state.settings.examples, format!("{}/console/", state.settings.context_path));
    routes.add_page(Traffic, "GET", "/examples/price-board",   Read,    move |_| pages::example(is_on, Ok(pages::redirect("price-board/"))));
    routes.add_page(Traffic, "GET", "/examples/price-board/*", Read,    move |path| pages::example(is_on, pages::file(BOARD, path)));
    routes.add_page(Traffic, "GET", "/clients/js/*",           Read,    move |path| pages::example(is_on, pages::file(CLIENT, path)));
    routes.add_page(Admin,   "GET", "/admin/health",           Public,  report(status::health));
    routes.add_page(Admin,   "GET", "/admin/ready",            Monitor, report(status::readiness));
    routes.add_page(Admin,   "GET", "/metrics",                Monitor, report(status::prometheus));
    routes.add_page(Admin,   "GET", "/admin/metrics",          Read,    report(status::eventmesh_metrics));
    routes.add_page(Admin,   "GET", "/admin/shards",           Read,    report(status::shards));
    routes.add_page(Admin,   "GET", "/admin/cluster",          Read,    report(status::cluster));
    routes.add_page(Admin,   "GET", "/admin/cluster/rules",    Read,    report(status::shared_rules));
    routes.add_page(Admin,   "GET", "/",                       Public,  move |_| Ok(pages::redirect(&console)));
    routes.add_page(Admin,   "GET", "/console",                Public,  |_| Ok(pages::redirect("console/")));
    routes.add_page(Admin,   "GET", "/console/*",              Public,  |path| pages::file(CONSOLE, path));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;

    #[test]
    fn the_openapi_description_has_exactly_the_routes_that_are_not_pages() {
        let is_page = |(method, path): &(&str, &str)| {
            let folders = ["/console", "/examples/", "/clients/"];
            (*method, *path) == ("GET", "/") || folders.iter().any(|it| path.starts_with(it))
        };
        let (routes, _) = all(&ServerState::for_tests());
        let served = routes.paths().filter(|route| !is_page(route));
        let served =
            BTreeSet::from_iter(served.map(|(method, path)| (path, method.to_lowercase())));
        let description: Value =
            serde_saphyr::from_str(include_str!("../../docs/openapi.yaml")).unwrap();
        let described =
            description["paths"].as_object().unwrap().iter().flat_map(|(path, item)| {
                item.as_object().unwrap().keys().map(move |method| (&**path, method.clone()))
            });
        assert_eq!(BTreeSet::from_iter(described), served);
    }
}
