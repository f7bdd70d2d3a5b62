//! Holds back the *wide* requests, which change subscriptions in several logs, while logs are added.
//!
//! A new log starts with a copy of the pattern groups, which no such request may pass by. Later
//! requests wait behind one that is held, so that each client's keep their order.

use foldhash::HashSet;

use crate::{Caller, Request, RequestId};

#[derive(Default)]
pub(super) struct HeldRequests {
    /// The wide requests that have yet to be answered.
    under_way: HashSet<RequestId>,
    /// Set while requests are held back.
    held: Option<Vec<(RequestId, Caller, Request)>>,
}

impl HeldRequests {
    /// Returns a request, unless it has to wait.
    pub(super) fn admit(
        &mut self,
        request_id: RequestId,
        caller: &Caller,
        request: Request,
    ) -> Option<Request> {
        let is_wide = is_wide(&request);
        if let Some(held) = self.held.as_mut().filter(|held| is_wide || !held.is_empty()) {
            held.push((request_id, caller.clone(), request));
            return None;
        }
        if is_wide {
            self.under_way.insert(request_id);
        }
        Some(request)
    }

    pub(super) fn on_answered(&mut self, request_id: RequestId) {
        if self.has_any_under_way() {
            self.under_way.remove(&request_id);
        }
    }

    pub(super) fn has_any_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub(super) fn hold(&mut self) {
        self.held.get_or_insert_default();
    }

    pub(super) fn release(&mut self) -> Vec<(RequestId, Caller, Request)> {
        self.held.take().unwrap_or_default()
    }
}

fn is_wide(request: &Request) -> bool {
    match request {
        Request::Subscribe(subscription) => subscription.topics.single().is_none(),
        Request::Unsubscribe { topics, .. } => {
            topics.as_ref().is_none_or(|it| it.single().is_none())
        }
        Request::Seek { topics, .. } => topics.single().is_none(),
        Request::RemoveGroup(key) => key.topics.single().is_none(),
        _ => false,
    }
}
