//! Estimates what a compiled filter takes: its memory, its keys in an index, and its operations.

use super::expr::{Expr, Operand, Operation, Operator};
use super::value::Value;

/// What an index holds for one key, without its text: a slot in a table that may be half empty, and
/// the first node of the key's set of items.
const INDEX_KEY_BYTES: usize = 200;

/// A running total over the parts of a filter.
#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    pub(super) bytes: usize,
    /// How many index keys the filter has at most, and their memory.
    pub(super) keys: usize,
    pub(super) key_bytes: usize,
    pub(super) operations: usize,
    /// True if it searches text, calls a function or computes, any of which may take long.
    pub(super) has_costly_part: bool,
}

impl Footprint {
    /// Counts one allocation, as an allocator rounds it.
    pub(super) fn add_block(&mut self, bytes: usize) {
        if bytes > 0 {
            self.bytes += (bytes + 8).next_multiple_of(16).max(32);
        }
    }

    pub(super) fn add_list<T>(&mut self, list: &Vec<T>) {
        self.add_block(list.capacity() * size_of::<T>());
    }

    pub(super) fn add_texts(&mut self, texts: &Vec<String>) {
        self.add_list(texts);
        texts.iter().for_each(|text| self.add_block(text.capacity()));
    }

    /// Counts a value that may become an index key.
    pub(super) fn add_key(&mut self, text_bytes: usize) {
        self.keys += 1;
        self.key_bytes += INDEX_KEY_BYTES + text_bytes.next_multiple_of(32);
    }

    pub(super) fn add_expr(&mut self, expr: &Expr) {
        self.add_operand(&expr.first);
        self.add_list(&expr.operations);
        self.operations += 1 + expr.operations.len();
        for operation in &expr.operations {
            match operation {
                Operation::Not | Operation::Negate => {}
                Operation::Like(like) => like.measure(self),
                Operation::In(set) => set.measure(self),
                Operation::Binary(operator, right) => {
                    self.has_costly_part |= matches!(operator, Operator::Compute(_));
                    self.add_expr(right);
                }
            }
        }
    }

    pub(super) fn add_exprs(&mut self, exprs: &Vec<Expr>) {
        self.add_list(exprs);
        exprs.iter().for_each(|expr| self.add_expr(expr));
    }

    fn add_operand(&mut self, operand: &Operand) {
        match operand {
            Operand::Literal(Value::Text(text)) => {
                self.add_block(text.len());
                self.add_key(text.len());
            }
            Operand::Literal(value) => self.add_block(value.bytes()),
            Operand::Attribute(name) | Operand::Exists(name) => self.add_block(name.capacity()),
            Operand::Call(_, arguments) => {
                self.has_costly_part = true;
                self.add_exprs(arguments);
            }
            Operand::Has(name, like) => {
                self.add_block(name.capacity());
                like.measure(self);
            }
            Operand::Holds(expr) => {
                self.add_block(size_of::<Expr>());
                self.add_expr(expr);
            }
        }
    }
}
