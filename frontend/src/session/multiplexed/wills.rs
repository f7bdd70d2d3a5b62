//! The commands that leave and withdraw wills.

use millrace_core::{ApiError, Name, Request, Verb, Will};

use super::{Multiplexed, Pending, Sequel};
use crate::api::{AnswerKind, WillOp};
use crate::session::{Context, Core};
use crate::transport::Transport;
use crate::wills::{self, HEARTBEAT_MS};

impl Multiplexed {
    pub(super) fn leave_will(
        &mut self,
        id: Option<i64>,
        WillOp { topic, event, marks_stale, heartbeat_ms }: WillOp,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        // A will that is refused here must not make a reader's connection subject to heartbeats.
        cx.check_events((&event).into())?;
        cx.caller().check_events(Verb::Publish, &topic, (&event).into())?;
        let by_default = HEARTBEAT_MS.min(cx.config.keepalive_interval.as_millis() as u64);
        cx.conn
            .wills
            .get_or_insert_default()
            .add(&topic, heartbeat_ms.map_or(by_default, u64::from))?;
        cx.shard.schedule_heartbeat(cx.conn);
        let login = serde_json::to_string(&cx.conn.login.principal().identity())
            .expect("it has only text and numbers");
        let will = Will { owner: wills::owner(cx.shard.id, cx.conn.id), event, marks_stale, login };
        let tag =
            self.pending.insert(Pending { id, kind: AnswerKind::Plain, sequel: Sequel::Nothing });
        cx.submit_checked(tag as u64, bytes, Request::Will(topic, Box::new(will)), Ok(()), core);
        Ok(())
    }

    pub(super) fn withdraw_wills(
        &mut self,
        id: Option<i64>,
        topic: Name,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) {
        let sequel = Sequel::Withdrawal(
            topic.clone(),
            cx.conn.wills.as_ref().map_or(0, |wills| wills.will_count()),
        );
        let tag = self.pending.insert(Pending { id, kind: AnswerKind::Withdraw, sequel });
        cx.submit(
            tag as u64,
            bytes,
            Request::WithdrawWills(topic, wills::owner(cx.shard.id, cx.conn.id)),
            core,
        );
    }
}

pub(super) fn on_withdrawn(topic: &Name, will_count: u64, cx: &mut Context<'_, impl Transport>) {
    cx.conn.wills.iter_mut().for_each(|wills| wills.on_withdrawn(topic, will_count));
    cx.shard.schedule_heartbeat(cx.conn);
}
