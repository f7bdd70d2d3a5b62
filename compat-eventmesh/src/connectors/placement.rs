//! Which worker a connector goes to.
//!
//! A new one goes where EventMesh would put it. One that is running moves there only if that evens the
//! load, so a worker that comes or goes does not restart everything.

/// Its place among so many workers, of which there is at least one, in the order of their ids.
pub(super) fn home_of(connector: &str, workers: usize) -> usize {
    let java_hash = |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit));
    connector.encode_utf16().fold(0, java_hash).rem_euclid(workers as i32) as usize
}

/// For each connector, which is given with its worker's place, whether it should go to its home.
pub(super) fn should_move(placed: &[(&str, usize)], workers: usize) -> Vec<bool> {
    let mut loads = vec![0_usize; workers];
    placed.iter().for_each(|(_, place)| loads[*place] += 1);
    let judge = |&(connector, place): &(&str, usize)| {
        let instance_id = home_of(connector, workers);
        let moves = loads[place] > loads[instance_id] + 1;
        loads[place] -= usize::from(moves);
        loads[instance_id] += usize::from(moves);
        moves
    };
    placed.iter().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_home_is_by_javas_hash() {
        assert_eq!(home_of("c1", 10_000), 3118);
        assert_eq!(home_of("orders-sink", 3), 0);
        assert_eq!(home_of("orders-sink", 7), (-1_813_797_765_i32).rem_euclid(7) as usize);
    }

    #[test]
    fn a_new_worker_takes_its_share_and_little_else_moves() {
        let ids = Vec::from_iter((0..120).map(|number| format!("connector-{number}")));
        let placed = Vec::from_iter(ids.iter().map(|id| (&**id, home_of(id, 3))));
        let moves = should_move(&placed, 4);
        let moved = placed.iter().zip(moves).filter(|(_, moves)| *moves);
        let homes = Vec::from_iter(moved.map(|((id, _), _)| home_of(id, 4)));
        let to_newcomer = homes.iter().filter(|instance_id| **instance_id == 3).count();
        assert!(to_newcomer >= 25 && homes.len() < 60, "{to_newcomer} of {}", homes.len());
    }
}
