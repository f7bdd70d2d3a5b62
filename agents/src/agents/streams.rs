//! Streams of chunks: the turns of a session, and the publish and subscribe routes, which need no
//! agent.
//!
//! A chunk does not say which turn it belongs to. So after a turn that the agent has not finished,
//! the session moves to the next *generation* of its client's lite topic, and late chunks stay in
//! the old one.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::{Lite, LitePoll, ReadMode, SessionLiteKind, StoredEntry};
use millrace_core::{
    Answer, ApiError, Caller, ErrorCode, Frame, FrameKind, Name, Offset, Parser, Parts, Request,
    Verb,
};
use millrace_frontend::{Principal, Response};
use millrace_gateway::{Context, Exchange};
use serde_json::json;

use super::chunk::Chunk;
use super::directory::{Directory, prompt_topic};
use super::sessions::{Session, Sessions};

const TURN_MS_DEFAULT: u64 = 120_000;
const TURN_MS_MIN: u64 = 1000;
const TURN_MS_MAX: i64 = 24 * 60 * 60 * 1000;
/// Lite topics are never removed, so generations wrap around.
const GENERATIONS: u16 = 1024;

const POLL_CHUNKS_MAX: usize = 256;
/// Polls are short, so that the caller's rights and the session's state are checked again often.
const POLL_TIME_MAX: Duration = Duration::from_secs(1);
/// How long to wait for a session's lock. A client may reconnect before its shard has noticed that
/// the old connection closed.
const LOCK_TIMEOUT: Duration = Duration::from_millis(300);

pub(super) struct Streams {
    cx: Rc<Context>,
    directory: Rc<Directory>,
    sessions: Rc<Sessions>,
    /// The sessions that have a turn in progress on this instance.
    in_turn: RefCell<HashSet<String>>,
    /// The sessions that have a subscriber on this instance.
    subscribed: RefCell<HashSet<String>>,
}

impl Streams {
    pub(super) fn new(
        cx: &Rc<Context>,
        directory: &Rc<Directory>,
        sessions: &Rc<Sessions>,
    ) -> Self {
        Self {
            cx: Rc::clone(cx),
            directory: Rc::clone(directory),
            sessions: Rc::clone(sessions),
            in_turn: RefCell::default(),
            subscribed: RefCell::default(),
        }
    }

    /// Sends a prompt to the session's agent, and streams the answer to the client.
    pub(super) async fn run_turn(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (parser, principal, id) =
            (&mut Parser::default(), exchange.principal(), exchange.param(0));
        let fields = exchange.fields(parser)?;
        let (prompt, model) = (fields.required("prompt")?, fields.filled("model")?);
        let turn_ms = match fields.clamped("timeoutMs", 0..=TURN_MS_MAX, 0)? {
            0 => TURN_MS_DEFAULT,
            requested => requested.max(TURN_MS_MIN),
        };
        let (key, deadline) = (principal.key(id), Instant::now() + Duration::from_millis(turn_ms));
        self.sessions.fetch_owned(&principal, id).await?;
        let _lock =
            lock_session(&self.in_turn, &key, "the session is in the middle of a turn").await?;
        let mut session = self.sessions.fetch_owned(&principal, id).await?;
        self.sessions.check_open(&principal, id)?;
        if session.unfinished_turn_ms.replace(turn_ms).is_some() {
            session.generation = (session.generation + 1) % GENERATIONS;
        }
        let answers = answer_topic(&session)?;
        let reply_to = format!("{}#{}", answers.parent().as_str(), answers.name());
        let mut attributes = vec![("sid".into(), id.into()), ("replyTo".into(), reply_to.into())];
        let model = model.or(session.model.as_deref().map(Into::into));
        attributes.extend(model.map(|model| ("model".into(), model)));
        let frame = Frame::new(
            FrameKind::Prompt,
            Parts { attributes, data: Some(prompt.as_bytes().into()) },
        );
        frame.check()?;

        let before = self.head_offset(&principal.as_operator(), &answers).await?;
        let agent = self.sessions.check_open(&principal, id)?;
        self.sessions.put(&key, &session).await?;
        self.cx.publish_frame(&principal, prompt_topic(&session.agent)?, &frame, None).await?;
        exchange.open_stream();
        let last =
            self.relay_answer(exchange, (&answers, before), agent.owner.as_deref(), deadline).await;
        match &last {
            Ok(_) => self.sessions.finish_turn(&key, session).await,
            Err(_) => self.cx.stats.turns_unfinished.add(1),
        }
        exchange.send_last(last.unwrap_or_else(|it| Chunk::from_error(id, &it.message).to_line()));
        Ok(Response::empty())
    }

    /// Streams the chunks that the user `agent` has written after the offset `after`. The lines
    /// that end with the last chunk are returned, for the caller to send.
    async fn relay_answer(
        &self,
        exchange: &Exchange,
        (answers, mut after): (&Lite, Offset),
        agent: Option<&str>,
        deadline: Instant,
    ) -> Result<String, ApiError> {
        let (operator, mut head_at_deadline) = (exchange.principal().as_operator(), None);
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            // Chunks that the agent wrote before the deadline still reach a client that reads
            // slowly.
            if remaining.is_zero() && head_at_deadline.is_none() {
                head_at_deadline = Some(self.head_offset(&operator, answers).await?);
            }
            if head_at_deadline.is_some_and(|head| head <= after) {
                return Err(ApiError::new(ErrorCode::AgentTimeout, "timeout"));
            }
            let wait =
                if remaining.is_zero() { POLL_TIME_MAX } else { remaining.min(POLL_TIME_MAX) };
            let entries =
                self.read(exchange, &operator, answers, ReadMode::After(after), wait).await?;
            if entries.is_empty() {
                self.sessions.check_open(&exchange.principal(), exchange.param(0))?;
            }
            let is_stuck = entries.is_empty() && remaining.is_zero();
            if is_stuck || entries.first().is_some_and(|first| !first.follows(after)) {
                let message = "retention has taken chunks that were not yet read";
                return Err(ApiError::new(ErrorCode::ChunksGone, message));
            }
            let is_wanted = |entry: &StoredEntry, chunk: &Chunk| {
                let is_for_session = chunk.session_id == exchange.param(0);
                let is_forged = is_for_session && entry.is_foreign_to(agent);
                self.cx.stats.chunks_ignored.add(usize::from(is_forged));
                is_for_session && !is_forged
            };
            let (lines, is_done) = encode_chunks(&entries, is_wanted, &mut after);
            if is_done {
                return Ok(lines);
            }
            exchange.send(lines).await?;
        }
    }

    pub(super) async fn publish(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let chunk = Chunk::from_fields(id, &exchange.fields(&mut Parser::default())?)?;
        let (chunks, session) = self.authorize_chunks(&principal, id).await?;
        // The chunk carries the session's owner, so that it stays private after the session has
        // ended.
        let owner = session.as_ref().and_then(|session| session.owner.as_deref());
        self.cx.publish_frame(&principal, chunks, &chunk.to_frame(), owner).await?;
        Ok(Response::new(201, json!({"status": "published"})))
    }

    /// Streams one answer. The topic's position advances only past a whole answer, so a subscriber
    /// that reconnects in the middle of one gets all of it.
    pub(super) async fn subscribe(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (principal, id) = (exchange.principal(), exchange.param(0));
        let ((chunks, session), key) =
            (self.authorize_chunks(&principal, id).await?, principal.key(id));
        // While the session is open, `authorize_chunks` has already checked who may read.
        let reader = principal.user().filter(|_| session.is_none());
        principal.caller.check_lite(Verb::Subscribe, &chunks)?;
        let _lock = lock_session(&self.subscribed, &key, "the session has a subscriber").await?;
        exchange.open_stream();
        let relay = async {
            let (mut reading, mut after) = (ReadMode::Peek, Offset(0));
            loop {
                let caller = exchange.principal().caller;
                let entries = self.read(exchange, &caller, &chunks, reading, POLL_TIME_MAX).await?;
                if entries.iter().any(|entry| entry.is_foreign_to(reader.as_deref())) {
                    return Err(ApiError::forbidden("sessionId belongs to another user"));
                }
                let (lines, is_done) = encode_chunks(&entries, |_, _| true, &mut after);
                if is_done {
                    // Advance first, so that a client which disconnects right after these lines
                    // does not get them again.
                    self.cx
                        .core
                        .request(&caller, Request::AdvanceLite(chunks.clone(), after))
                        .await?;
                    return Ok::<_, ApiError>(lines);
                }
                exchange.send(lines).await?;
                reading = if entries.is_empty() { reading } else { ReadMode::After(after) };
            }
        };
        exchange.send_last(
            relay.await.unwrap_or_else(|it| Chunk::from_error(id, &it.message).to_line()),
        );
        Ok(Response::empty())
    }

    /// Returns the lite topic for the chunks of `id`, and its session if access rules are in force.
    /// Only the owner and the agent may use the id of an open session. For any other id, the access
    /// rules alone decide.
    async fn authorize_chunks(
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
            let agent = self.directory.get(&principal.key(&session.agent));
            if !agent.is_some_and(|agent| principal.may_act_for(&agent.owner)) {
                principal.check_owner("sessionId", &session.owner)?;
            }
        }
        Ok((Lite::of_session(SessionLiteKind::Chunks, id)?, session))
    }

    async fn head_offset(&self, caller: &Caller, lite: &Lite) -> Result<Offset, ApiError> {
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
        reading: ReadMode,
        wait: Duration,
    ) -> Result<Vec<StoredEntry>, ApiError> {
        let timeout_ms = wait.as_millis() as u64 + 1;
        let poll = LitePoll { lite: lite.clone(), reading, max: POLL_CHUNKS_MAX, timeout_ms };
        exchange.while_connected(self.cx.core.poll_lite(caller, poll)).await?
    }
}

fn answer_topic(Session { client, generation, .. }: &Session) -> Result<Lite, ApiError> {
    let suffix = if *generation == 0 { String::new() } else { format!("~{generation}") };
    Lite::of_session(SessionLiteKind::Answers, &format!("{client}{suffix}"))
}

/// Encodes the wanted chunks in `entries`, up to the last chunk of an answer, and returns whether
/// that chunk was found. Moves `after` to the last entry that was read.
fn encode_chunks(
    entries: &[StoredEntry],
    is_wanted: impl Fn(&StoredEntry, &Chunk) -> bool,
    after: &mut Offset,
) -> (String, bool) {
    let (mut parser, mut lines) = (Parser::default(), String::new());
    for entry in entries {
        *after = entry.offset();
        let chunk = Chunk::from_entry(&mut parser, entry);
        if let Some(chunk) = chunk.filter(|it| is_wanted(entry, it)) {
            lines += &chunk.to_line();
            if chunk.done {
                return (lines, true);
            }
        }
    }
    (lines, false)
}

/// Locks `key` until the guard is dropped. Fails with the message `if_locked` if another request
/// keeps holding it.
async fn lock_session<'a>(
    locked: &'a RefCell<HashSet<String>>,
    key: &'a str,
    if_locked: &str,
) -> Result<impl Drop + use<'a>, ApiError> {
    let started = Instant::now();
    while !locked.borrow_mut().insert(key.to_owned()) {
        if started.elapsed() > LOCK_TIMEOUT {
            return Err(ApiError::new(ErrorCode::Conflict, if_locked));
        }
        tokio::time::sleep(LOCK_TIMEOUT / 20).await;
    }
    Ok(scopeguard::guard((), move |()| _ = locked.borrow_mut().remove(key)))
}
