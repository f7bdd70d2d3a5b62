//! Streams of chunks: a session's turns, and the pair of routes that needs no agent.
//!
//! A chunk does not say which turn it belongs to. So after a turn that its agent has not finished, the
//! session moves on to the next *generation* of its client's lite topic, and late chunks stay behind.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::{Lite, LitePoll, Reading, StoredEntry, Traffic};
use millrace_core::{
    Answer, ApiError, Caller, ErrorCode, Frame, FrameKind, Name, Offset, Parser, Parts, Request,
    Verb,
};
use millrace_frontend::{Principal, Response};
use millrace_gateway::Exchange;
use serde_json::json;

use super::chunk::Chunk;
use super::sessions::Session;
use super::{Agents, prompts_of};

const TURN_MS: u64 = 120_000;
const TURN_MS_MIN: u64 = 1000;
const TURN_MS_MAX: i64 = 24 * 60 * 60 * 1000;
/// Lite topics are never removed, so generations come round again.
const GENERATIONS: u16 = 1024;

const CHUNKS_AT_ONCE_MAX: usize = 256;
/// Each poll is judged by the rights of its time, and by whether its session is still open.
const POLL_TIME_MAX: Duration = Duration::from_secs(1);
/// A client that has hung up may be back before its shard has noticed.
const SEAT_PATIENCE: Duration = Duration::from_millis(300);

impl Agents {
    pub(crate) async fn turn(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal, id) =
            (&mut Parser::default(), exchange.principal(), exchange.param(0));
        let fields = exchange.fields(parser)?;
        let (prompt, model) = (fields.required("prompt")?, fields.filled("model")?);
        let turn_ms = match fields.clamped("timeoutMs", 0..=TURN_MS_MAX, 0)? {
            0 => TURN_MS,
            asked => asked.max(TURN_MS_MIN),
        };
        let (key, deadline) = (principal.key(id), Instant::now() + Duration::from_millis(turn_ms));
        self.own_session(&principal, id).await?;
        let _seat =
            take_seat(&self.in_turn, &key, "the session is in the middle of a turn").await?;
        let mut session = self.own_session(&principal, id).await?;
        self.check_open(&principal, id)?;
        if session.unfinished_turn_ms.replace(turn_ms).is_some() {
            session.generation = (session.generation + 1) % GENERATIONS;
        }
        let answers = answers_of(&session)?;
        let reply_to = format!("{}#{}", answers.parent().as_str(), answers.name());
        let mut attributes = vec![("sid".into(), id.into()), ("replyTo".into(), reply_to.into())];
        let model = model.or(session.model.as_deref().map(Into::into));
        attributes.extend(model.map(|model| ("model".into(), model)));
        let frame = Frame::new(
            FrameKind::Prompt,
            Parts { attributes, data: Some(prompt.as_bytes().into()) },
        );
        frame.check()?;

        let before = self.head_of(&principal.as_operator(), &answers).await?;
        let agent = self.check_open(&principal, id)?;
        self.sessions.put(&key, &session).await?;
        self.cx.publish_frame(&principal, prompts_of(&session.agent)?, &frame, None).await?;
        exchange.open_stream();
        let last =
            self.relay_answer(exchange, (&answers, before), agent.owner.as_deref(), deadline).await;
        match &last {
            Ok(_) if self.open_row(&key).is_some() => {
                // Without this, the next turn only takes a new generation for nothing.
                let _ = self
                    .sessions
                    .put_volatile(&key, &Session { unfinished_turn_ms: None, ..session })
                    .await;
            }
            Ok(_) => {}
            Err(_) => self.cx.stats.turns_unfinished.add(1),
        }
        exchange.send_last(last.unwrap_or_else(|it| Chunk::of_failure(id, &it.message).to_line()));
        Ok(Response::empty())
    }

    /// Sends the chunks of the user `agent` beyond `after`. Returns the lines that end in the last one, unsent.
    async fn relay_answer(
        &self,
        exchange: &Exchange,
        (answers, mut after): (&Lite, Offset),
        agent: Option<&str>,
        deadline: Instant,
    ) -> Result<String, ApiError> {
        let (operator, mut in_time) = (exchange.principal().as_operator(), None);
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            // What the agent has written in time is not lost to a client that reads slowly.
            if left.is_zero() && in_time.is_none() {
                in_time = Some(self.head_of(&operator, answers).await?);
            }
            if in_time.is_some_and(|head| head <= after) {
                return Err(ApiError::new(ErrorCode::AgentTimeout, "timeout"));
            }
            let wait = if left.is_zero() { POLL_TIME_MAX } else { left.min(POLL_TIME_MAX) };
            let entries =
                self.read(exchange, &operator, answers, Reading::After(after), wait).await?;
            if entries.is_empty() {
                self.check_open(&exchange.principal(), exchange.param(0))?;
            }
            let is_stuck = entries.is_empty() && left.is_zero();
            if is_stuck || entries.first().is_some_and(|first| first.offset() != after.next()) {
                let message = "retention has taken chunks that were not yet read";
                return Err(ApiError::new(ErrorCode::ChunksGone, message));
            }
            let is_wanted = |entry: &StoredEntry, chunk: &Chunk| {
                let is_for_session = chunk.session_id == exchange.param(0);
                let is_forged = is_for_session && entry.is_foreign_to(agent);
                self.cx.stats.chunks_ignored.add(usize::from(is_forged));
                is_for_session && !is_forged
            };
            let (lines, is_done) = lines_of(&entries, is_wanted, &mut after);
            if is_done {
                return Ok(lines);
            }
            exchange.send(lines).await?;
        }
    }

    pub(crate) async fn publish_chunk(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let chunk = Chunk::of_fields(id, &exchange.fields(&mut Parser::default())?)?;
        let (chunks, session) = self.chunks_of(&principal, id).await?;
        // The chunk stays its owner's when the session has ended.
        let owner = session.as_ref().and_then(|session| session.owner.as_deref());
        self.cx.publish_frame(&principal, chunks, &chunk.to_frame(), owner).await?;
        Ok(Response::new(201, json!({"status": "published"})))
    }

    /// The position moves only past a whole answer, so a subscriber that comes back in the middle gets all of it.
    pub(crate) async fn subscribe_to_chunks(
        &self,
        exchange: &Exchange,
    ) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let ((chunks, session), key) = (self.chunks_of(&principal, id).await?, principal.key(id));
        // While the session is open, its row has decided who may read.
        let reader = principal.user().filter(|_| session.is_none());
        principal.caller.check_lite(Verb::Subscribe, &chunks)?;
        let _seat = take_seat(&self.subscribed, &key, "the session has a subscriber").await?;
        exchange.open_stream();
        let relay = async {
            let (mut reading, mut after) = (Reading::Peek, Offset(0));
            loop {
                let caller = exchange.principal().caller;
                let entries = self.read(exchange, &caller, &chunks, reading, POLL_TIME_MAX).await?;
                if entries.iter().any(|entry| entry.is_foreign_to(reader.as_deref())) {
                    return Err(ApiError::forbidden("sessionId belongs to another user"));
                }
                let (lines, is_done) = lines_of(&entries, |_, _| true, &mut after);
                if is_done {
                    // A client that hangs up as soon as it has these must not get them again.
                    self.cx.core.request(&caller, Request::PassLite(chunks.clone(), after)).await?;
                    return Ok::<_, ApiError>(lines);
                }
                exchange.send(lines).await?;
                reading = if entries.is_empty() { reading } else { Reading::After(after) };
            }
        };
        exchange.send_last(
            relay.await.unwrap_or_else(|it| Chunk::of_failure(id, &it.message).to_line()),
        );
        Ok(Response::empty())
    }

    /// The id of an open session is for its owner and for its agent. Any other is up to the rules.
    /// Under access rules, it also returns that session.
    async fn chunks_of(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<(Lite, Option<Rc<Session>>), ApiError> {
        Name::new("sessionId, with the prefix \"session.\",", &format!("session.{id}"))?;
        let session = match principal.caller.name() {
            Some(_) => self.sessions.fetch(&principal.key(id)).await?,
            None => None,
        };
        if let Some(session) = &session {
            let agent = self.agents.get(&principal.key(&session.agent));
            if !agent.is_some_and(|agent| principal.may_act_for(&agent.owner)) {
                principal.check_owner("sessionId", &session.owner)?;
            }
        }
        Ok((Lite::of_session(Traffic::Chunks, id)?, session))
    }

    async fn head_of(&self, caller: &Caller, lite: &Lite) -> Result<Offset, ApiError> {
        match self.cx.core.request(caller, Request::OpenLite(lite.clone())).await? {
            Answer::LiteHead(head) => Ok(head),
            other => unreachable!("opening a lite topic was answered with {other:?}"),
        }
    }

    async fn read(
        &self,
        exchange: &Exchange,
        caller: &Caller,
        lite: &Lite,
        reading: Reading,
        wait: Duration,
    ) -> Result<Vec<StoredEntry>, ApiError> {
        let timeout_ms = wait.as_millis() as u64 + 1;
        let poll = LitePoll { lite: lite.clone(), reading, max: CHUNKS_AT_ONCE_MAX, timeout_ms };
        Ok(exchange.while_connected(self.cx.core.poll_lite(caller, poll)).await??)
    }
}

fn answers_of(Session { client, generation, .. }: &Session) -> Result<Lite, ApiError> {
    let suffix = if *generation == 0 { String::new() } else { format!("~{generation}") };
    Ok(Lite::of_session(Traffic::Answers, &format!("{client}{suffix}"))?)
}

/// The wanted chunks among `entries`, up to a last one, and whether that came.
/// It moves `after` as far as it has read.
fn lines_of(
    entries: &[StoredEntry],
    is_wanted: impl Fn(&StoredEntry, &Chunk) -> bool,
    after: &mut Offset,
) -> (String, bool) {
    let (mut parser, mut lines) = (Parser::default(), String::new());
    for entry in entries {
        *after = entry.offset();
        let chunk = Chunk::of_entry(&mut parser, entry);
        if let Some(chunk) = chunk.filter(|it| is_wanted(entry, it)) {
            lines += &chunk.to_line();
            if chunk.done {
                return (lines, true);
            }
        }
    }
    (lines, false)
}

/// Keeps others from `key` until it is dropped.
async fn take_seat<'a>(
    seats: &'a RefCell<HashSet<String>>,
    key: &'a str,
    if_taken: &str,
) -> Result<impl Drop + use<'a>, ApiError> {
    let began = Instant::now();
    while !seats.borrow_mut().insert(key.to_owned()) {
        if began.elapsed() > SEAT_PATIENCE {
            return Err(ApiError::new(ErrorCode::Conflict, if_taken));
        }
        tokio::time::sleep(SEAT_PATIENCE / 20).await;
    }
    Ok(scopeguard::guard((), move |()| _ = seats.borrow_mut().remove(key)))
}
