//! Connects the gateway's loop to the mailboxes.

use std::io;
use std::os::fd::OwnedFd;

use millrace_core::Message;
use millrace_frontend::{FrontendMessage, Outgoing, ReplyAddress, ResponsePart};
use millrace_gateway::{Input, Mailboxes};

use super::channels::{Channels, Mail, Milestone};

pub(crate) struct GatewayMailboxes(pub(crate) Channels);

impl Mailboxes for GatewayMailboxes {
    fn waker(&self) -> io::Result<OwnedFd> {
        self.0.waker().descriptor()
    }

    fn receive(&mut self) -> Vec<Input> {
        self.0.waker().begin_turn();
        let input = |mail| match mail {
            Mail::Messages(messages) => Input::Core(messages),
            Mail::Change(step, reports) => Input::Change(step, reports),
            Mail::Gateway(input) => *input,
            Mail::Drain => Input::Drain,
            Mail::Close => Input::Close,
            Mail::Done(..) | Mail::Connection(..) | Mail::Frontend(_) | Mail::Lines(_) => {
                unreachable!("the gateway has no logs, no front end and no lines")
            }
        };
        self.0.mail().map(input).collect()
    }

    fn send(
        &mut self,
        messages: &mut [Vec<Message>],
        responses: Vec<(ReplyAddress, ResponsePart)>,
    ) -> bool {
        let address = |(to, part): (ReplyAddress, _)| {
            Outgoing::Shard(to.shard, FrontendMessage::Response(to, part))
        };
        self.0.pass_messages(messages) & self.0.send(responses.into_iter().map(address))
    }

    fn may_sleep(&self) -> bool {
        self.0.waker().try_sleep()
    }

    fn report_started(&self) {
        self.0.reach(Milestone::Started);
    }

    fn report_drained(&self) {
        self.0.reach(Milestone::Drained);
    }
}
