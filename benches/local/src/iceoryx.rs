//! iceoryx2, from a publisher straight to its subscriber, or through a thread on the other core.

use anyhow::Result;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;

use crate::measure::{Event, IN_FLIGHT, Path, Spinner};

pub struct Iceoryx {
    _relay: Option<Spinner>,
    publisher: Publisher<ipc::Service, Event, ()>,
    subscriber: Subscriber<ipc::Service, Event, ()>,
    _node: Node<ipc::Service>,
}

fn open(node: &Node<ipc::Service>, name: &str) -> Result<PortFactory<ipc::Service, Event, ()>> {
    let name = ServiceName::new(&format!("race-{}-{name}", std::process::id()))?;
    let builder = node.service_builder(&name).publish_subscribe::<Event>();
    let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
    Ok(builder.subscriber_max_buffer_size(IN_FLIGHT).open_or_create()?)
}

/// A publisher to one service, and a subscriber of another or the same.
fn ports(to: &str, from: &str) -> Result<Iceoryx> {
    let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create()?;
    let subscriber = open(&node, from)?.subscriber_builder().create()?;
    let publisher = open(&node, to)?.publisher_builder().create()?;
    Ok(Iceoryx { _relay: None, publisher, subscriber, _node: node })
}

pub fn start(is_relayed: bool) -> Result<Iceoryx> {
    set_log_level(LogLevel::Error);
    if !is_relayed {
        return ports("out", "out");
    }
    let client = ports("out", "back")?;
    let relay = Spinner::start(|| {
        let relay = ports("back", "out")?;
        Ok(move || {
            let relay = &relay;
            while let Some(sample) = relay.subscriber.receive()? {
                relay.publisher.send_copy(*sample)?;
            }
            Ok(())
        })
    });
    Ok(Iceoryx { _relay: Some(relay), ..client })
}

impl Path for Iceoryx {
    fn publish(&mut self, event: &Event) -> Result<bool> {
        Ok(self.publisher.loan_uninit()?.write_payload(*event).send().map(|_| true)?)
    }

    fn poll(&mut self, mut on_event: impl FnMut(&[u8])) -> Result<()> {
        while let Some(sample) = self.subscriber.receive()? {
            on_event(&*sample);
        }
        Ok(())
    }
}
