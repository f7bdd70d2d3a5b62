//! Chooses the worker for a connector.
//!
//! A new connector goes to its *preferred* worker, which is the one that EventMesh would choose. A
//! running connector moves there only if that evens the load, so a worker that joins or leaves does
//! not restart everything.

/// Returns the index of the preferred worker, among workers sorted by id. `workers` must not be 0.
pub(super) fn preferred_worker(connector: &str, workers: usize) -> usize {
    let java_hash = |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit));
    connector.encode_utf16().fold(0, java_hash).rem_euclid(workers as i32) as usize
}

/// Takes each connector with the index of its current worker, and returns whether each should move
/// to its preferred worker.
pub(super) fn should_move(placed: &[(&str, usize)], workers: usize) -> Vec<bool> {
    let mut loads = vec![0_usize; workers];
    placed.iter().for_each(|(_, index)| loads[*index] += 1);
    let decide = |&(connector, index): &(&str, usize)| {
        let preferred = preferred_worker(connector, workers);
        let moves = loads[index] > loads[preferred] + 1;
        loads[index] -= usize::from(moves);
        loads[preferred] += usize::from(moves);
        moves
    };
    placed.iter().map(decide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preferred_worker_follows_javas_string_hash() {
        assert_eq!(preferred_worker("c1", 10_000), 3118);
        assert_eq!(preferred_worker("orders-sink", 3), 0);
        assert_eq!(preferred_worker("orders-sink", 7), (-1_813_797_765_i32).rem_euclid(7) as usize);
    }

    #[test]
    fn a_new_worker_takes_its_share_and_little_else_moves() {
        let ids = Vec::from_iter((0..120).map(|number| format!("connector-{number}")));
        let placed = Vec::from_iter(ids.iter().map(|id| (&**id, preferred_worker(id, 3))));
        let moves = should_move(&placed, 4);
        let moved = placed.iter().zip(moves).filter(|(_, moves)| *moves);
        let targets = Vec::from_iter(moved.map(|((id, _), _)| preferred_worker(id, 4)));
        let to_new_worker = targets.iter().filter(|preferred| **preferred == 3).count();
        assert!(to_new_worker >= 25 && targets.len() < 60, "{to_new_worker} of {}", targets.len());
    }
}
