//! The bridge's services, and which of their handlers each route leads to.

use std::rc::Rc;

use super::a2a::Gateway;
use super::agents::Agents;
use super::common::Common;
use super::connectors::Connectors;
use super::legacy::Legacy;
use super::registry::Registry;
use super::subscribers::Subscribers;
use super::visit::Visit;
use super::{Dialect, Failure, Response, RetCode};

pub(super) struct Services {
    agents: Rc<Agents>,
    gateway: Rc<Gateway>,
    legacy: Legacy,
    connectors: Rc<Connectors>,
    #[cfg(feature = "grpc")]
    pub(super) grpc: Rc<super::grpc::Server>,
}

impl Services {
    /// Returns when the rows that are in a file have been read.
    pub(super) async fn start(common: &Rc<Common>) -> anyhow::Result<Self> {
        let local = Registry::local(common.config.registry_path.clone())?;
        let shared = common.config.cluster.as_ref().map(|it| Registry::shared(it.meta.clone()));
        let registry = &shared.transpose()?.unwrap_or_else(|| Rc::clone(&local));
        let tasks = if common.config.shares_tasks { registry } else { &local };
        let subscribers = Subscribers::start(common, registry);
        let services = Self {
            agents: Agents::start(common, registry),
            gateway: Gateway::start(common, registry, tasks),
            connectors: Connectors::start(common, registry),
            #[cfg(feature = "grpc")]
            grpc: super::grpc::Server::new(common, &subscribers),
            legacy: Legacy::new(common, subscribers),
        };
        local.refresh().await?;
        Ok(services)
    }
}

macro_rules! endpoints {
    ($($name:ident => $service:ident.$handler:ident, $dialect:expr;)*) => {
        /// A route that the bridge serves.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "docs/eventmesh.md explains each route")]
        pub enum Endpoint {
            $($name,)*
        }

        impl Endpoint {
            /// How its refusals look.
            pub fn dialect(self) -> Dialect {
                use {Dialect::*, RetCode::*};
                match self {
                    $(Self::$name => $dialect,)*
                }
            }
        }

        impl Services {
            /// Each handler's future is boxed, so that a visit holds only its own.
            pub(super) async fn serve(&self, visit: &Visit) -> Result<Response, Failure> {
                match visit.inquiry.endpoint {
                    $(Endpoint::$name => Box::pin(self.$service.$handler(visit)).await,)*
                }
            }
        }
    };
}

endpoints! {
    RegisterAgent => agents.register, Plain;
    AgentReady => agents.ready, Plain;
    AgentHeartbeat => agents.heartbeat, Plain;
    UnregisterAgent => agents.unregister, Plain;
    OpenSession => agents.open_session, Plain;
    CloseSession => agents.close_session, Plain;
    Recommend => agents.recommend, Plain;
    Turn => agents.turn, Plain;
    PublishChunk => agents.publish_chunk, Plain;
    SubscribeToChunks => agents.subscribe_to_chunks, Plain;

    LegacyPublish => legacy.publish, Legacy(PublishFailed);
    LegacySubscribe => legacy.subscribe, Legacy(SubscribeFailed);
    LegacyUnsubscribe => legacy.unsubscribe, Legacy(UnsubscribeFailed);
    LocalSubscribe => legacy.subscribe_local, Legacy(SubscribeFailed);
    LocalUnsubscribe => legacy.unsubscribe_local, Legacy(UnsubscribeFailed);
    LegacyForm => legacy.serve_form, Form(Internal);

    ListConnectors => connectors.list, Plain;
    PutConnector => connectors.put, Plain;
    DeleteConnector => connectors.delete, Plain;
    ListWorkers => connectors.list_workers, Plain;
    RegisterWorker => connectors.register, Plain;
    WorkerHeartbeat => connectors.heartbeat, Plain;
    WorkerLeaves => connectors.leave, Plain;
    GetOffset => connectors.offset, Plain;
    SetOffset => connectors.set_offset, Plain;

    GatewayHealth => gateway.health, Gateway;
    SubmitTask => gateway.submit, Gateway;
    ListTasks => gateway.list, Gateway;
    GetTask => gateway.get, Gateway;
    CancelTask => gateway.cancel, Gateway;
    AwaitTask => gateway.wait, Gateway;
    StreamTask => gateway.stream, Gateway;
    PutCard => gateway.put_card, Gateway;
    GetCard => gateway.get_card, Gateway;
    DeleteCard => gateway.delete_card, Gateway;
    ListCards => gateway.list_cards, Gateway;
    CardHeartbeat => gateway.card_heartbeat, Gateway;
    PublicCard => gateway.public_card, Gateway;
    Rpc => gateway.rpc, JsonRpc;
}
