//! A response whose body is a long JSON array. It is rendered and sent a piece at a time, over as many
//! turns as that takes.

use millrace_core::{Answer, Rows};

use super::Context;
use super::http_responses::ResponseOptions;
use crate::api::{self, AnswerKind, RowFormat};
use crate::response::Response;
use crate::transport::Transport;

/// The work of rendering one event, without its bytes, and one row of a listing.
const EVENT_WORK: usize = 300;
const ROW_WORK: usize = 3000;

/// An answer that takes less work than this is rendered at once.
const SHORT_WORK_MAX: usize = 100_000;
/// A piece ends with the item that brings it to this much work.
const PIECE_WORK: usize = 30_000;

pub(super) struct LongResponse {
    /// The number of the response on its connection.
    pub(super) number: u64,
    options: ResponseOptions,
    kind: AnswerKind,
    /// The items that have yet to be rendered. They are taken from the end, which moves no other.
    rest: Option<Answer>,
    /// The status and headers, until they have been sent.
    head: Option<Response>,
    /// The body without its closing bracket, with the last piece first.
    pieces: Vec<Vec<u8>>,
    bytes: usize,
}

/// Whether an answer is an array that should not be rendered at once.
pub(super) fn is_long(kind: &AnswerKind, answer: &Answer) -> bool {
    // These two are objects.
    !matches!(kind, AnswerKind::Rows(RowFormat::Topic | RowFormat::Offsets))
        && items_to_leave(answer, SHORT_WORK_MAX) > 0
}

/// How many of an answer's items are left once so much work has been done on the last ones.
fn items_to_leave(answer: &Answer, work: usize) -> usize {
    fn count<T>(items: &[T], mut work: usize, work_of: impl Fn(&T) -> usize) -> usize {
        let is_taken = |item: &&T| {
            let has_work = work > 0;
            work = work.saturating_sub(work_of(item));
            has_work
        };
        items.len() - items.iter().rev().take_while(is_taken).count()
    }
    let event = |json: &str| EVENT_WORK + json.len() / 2;
    match answer {
        Answer::Deliveries(all) => count(all, work, |it| event(&it.event().json())),
        Answer::DeadLetters(all) => count(all, work, |it| event(&it.view().json())),
        // An entry is parsed again, and may be converted.
        Answer::Entries(all) => count(all, work, |_| ROW_WORK),
        Answer::Rows(rows) => {
            count(&rows.topics, work, |_| ROW_WORK) + count(&rows.subscriptions, work, |_| ROW_WORK)
        }
        _ => 0,
    }
}

/// Removes the items from `at` on, and returns them as an answer of their own.
fn split_off(answer: &mut Answer, at: usize) -> Answer {
    fn tail<T>(items: &mut Vec<T>, at: usize) -> Vec<T> {
        items.split_off(at.min(items.len()))
    }
    match answer {
        Answer::Deliveries(all) => Answer::Deliveries(tail(all, at)),
        Answer::DeadLetters(all) => Answer::DeadLetters(tail(all, at)),
        Answer::Entries(all) => Answer::Entries(tail(all, at)),
        Answer::Rows(rows) => {
            let mut part = Box::<Rows>::default();
            part.topics = tail(&mut rows.topics, at);
            part.subscriptions = tail(&mut rows.subscriptions, at);
            part.next = rows.next;
            Answer::Rows(part)
        }
        _ => unreachable!("only an array is long"),
    }
}

impl LongResponse {
    pub(super) fn new(
        number: u64,
        options: ResponseOptions,
        kind: AnswerKind,
        answer: Answer,
    ) -> Self {
        Self { number, options, kind, rest: Some(answer), head: None, pieces: Vec::new(), bytes: 0 }
    }

    /// Goes on for as long as the connection may. Returns the response's last bytes once all others have
    /// been written. Until then the connection is blocked, and will be resumed.
    pub(super) fn step(&mut self, cx: &mut Context<'_, impl Transport>) -> Option<&'static [u8]> {
        while self.rest.is_some() {
            cx.may_continue().then(|| self.render(cx))?;
            cx.conn.memory.held_bytes = self.bytes;
        }
        if let Some(head) = self.head.take() {
            match self.pieces.last_mut() {
                Some(first) => first[0] = b'[',
                None => (self.pieces, self.bytes) = (vec![b"[".into()], 1),
            }
            let date = cx.shard.date();
            cx.transport.write(cx.conn.id, |out| {
                self.options
                    .write_head(out, &head, date)
                    .head_only(head.content_type, self.bytes + 1)
            });
        }
        while !self.options.is_head && !self.pieces.is_empty() {
            if !cx.may_continue() || !cx.transport.has_room(cx.conn.id) {
                return None;
            }
            let piece = self.pieces.pop().expect("there is one");
            cx.write(|out| out.extend_from_slice(&piece));
            cx.shard.pacing.charge(piece.len() / 2);
            self.bytes -= piece.len();
            cx.conn.memory.held_bytes = self.bytes;
        }
        cx.conn.memory.held_bytes = 0;
        Some(if self.options.is_head { b"" } else { b"]" })
    }

    /// Renders the last items as an array of their own, and turns its opening bracket into a comma.
    fn render(&mut self, cx: &Context<'_, impl Transport>) {
        let rest = self.rest.as_mut().expect("the caller checked");
        let part = match items_to_leave(rest, PIECE_WORK) {
            0 => self.rest.take().expect("it was just used"),
            at => split_off(rest, at),
        };
        let mut response = api::http_answer(cx.config, &self.kind, part, Vec::new());
        let mut piece = std::mem::take(&mut response.body);
        cx.shard.pacing.charge(PIECE_WORK.max(piece.len() / 2));
        // The last items decide where the next page starts.
        self.head.get_or_insert(response);
        piece.pop();
        if piece.len() > 1 {
            piece[0] = b',';
            piece.shrink_to_fit();
            self.bytes += piece.len();
            self.pieces.push(piece);
        }
    }
}
