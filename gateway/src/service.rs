//! How a feature adds its routes to the shards, and its handlers to the gateway.
//!
//! Routes are added before any thread starts, and a service's state is created later, on the gateway's
//! thread. A forwarded request finds its handler by the number that it was given here.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use millrace_core::ApiError;
use millrace_frontend::{ErrorFormat, Port, Response, Route, RouteKind, RouteTable};

use crate::context::Context;
use crate::exchange::Exchange;

/// A feature that runs on the gateway's thread.
pub trait Service: Sized + 'static {
    /// Adds its routes, each with its handler.
    fn routes(routes: &mut Routes<'_, Self>);

    /// Creates its state, including all its tables, and starts its background tasks.
    fn start(cx: &Rc<Context>) -> Rc<Self>;
}

type ResponseFuture = LocalBoxFuture<'static, Result<Response, ApiError>>;
type UnboundHandler<S> = Box<dyn Fn(Rc<S>, Rc<Exchange>) -> ResponseFuture + Send>;
type Starter = Box<dyn FnOnce(&Rc<Context>) -> Vec<Handler> + Send>;

/// A handler with its service's state.
pub(crate) type Handler = Box<dyn Fn(Rc<Exchange>) -> ResponseFuture>;

/// The routes of the service `S`, while they are being added.
pub struct Routes<'a, S> {
    table: &'a mut RouteTable,
    first_number: usize,
    handlers: Vec<UnboundHandler<S>>,
}

impl<S: 'static> Routes<'_, S> {
    /// Adds a route. It is [lenient](Route::lenient) if EventMesh's clients or workers may call it,
    /// which holds for all but an operator's reads and deletes.
    pub fn add(
        &mut self,
        port: Port,
        method: &'static str,
        path: &'static str,
        kind: RouteKind,
        handler: impl AsyncFn(&S, &Exchange) -> Result<Response, ApiError> + Copy + Send + 'static,
    ) -> &mut Route {
        let number = self.first_number + self.handlers.len();
        self.handlers.push(Box::new(move |service, exchange| {
            Box::pin(async move { handler(&service, &exchange).await })
        }));
        let route = self.table.add_forwarded(port, method, path, kind, number);
        if port != Port::Admin || method == "POST" { route.lenient() } else { route }
    }

    /// Sets the error format of a port that is the service's own.
    pub fn set_error_format(&mut self, port: Port, format: ErrorFormat) {
        self.table.set_error_format(port, format);
    }
}

/// The services that a gateway is to start.
#[derive(Default)]
pub struct Services {
    starters: Vec<Starter>,
    handler_count: usize,
}

impl Services {
    /// Adds a service, and adds its routes to `table`.
    pub fn add<S: Service>(&mut self, table: &mut RouteTable) {
        let mut routes = Routes { table, first_number: self.handler_count, handlers: Vec::new() };
        S::routes(&mut routes);
        let handlers = routes.handlers;
        self.handler_count += handlers.len();
        self.starters.push(Box::new(move |cx| {
            let service = S::start(cx);
            let bind = |handler: UnboundHandler<S>| -> Handler {
                let service = Rc::clone(&service);
                Box::new(move |exchange| handler(Rc::clone(&service), exchange))
            };
            handlers.into_iter().map(bind).collect()
        }));
    }

    /// Starts all services, and returns their handlers in the order of their numbers.
    pub(crate) fn start(self, cx: &Rc<Context>) -> Vec<Handler> {
        self.starters.into_iter().flat_map(|start| start(cx)).collect()
    }
}
