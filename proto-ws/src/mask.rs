//! Masking, which is its own inverse (RFC 6455, section 5.3).

/// XORs `bytes`, which start `offset` bytes into a payload, with the repeating `mask`.
pub(crate) fn apply(mut mask: [u8; 4], offset: usize, bytes: &mut [u8]) {
    mask.rotate_left(offset % 4);
    let half = u64::from(u32::from_ne_bytes(mask));
    let wide_mask = half << 32 | half;

    let (words, tail) = bytes.as_chunks_mut();
    for word in words {
        *word = (u64::from_ne_bytes(*word) ^ wide_mask).to_ne_bytes();
    }
    for (byte, key) in tail.iter_mut().zip(wide_mask.to_ne_bytes()) {
        *byte ^= key;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_masking_a_byte_at_a_time() {
        let mask = [0x11, 0x22, 0x44, 0x88];
        for offset in 0..8 {
            for length in 0..70 {
                let mut bytes: Vec<u8> = (0..length).collect();
                super::apply(mask, offset, &mut bytes);
                let keys = mask.iter().cycle().skip(offset);
                assert!((0..length).zip(keys).map(|(byte, key)| byte ^ key).eq(bytes));
            }
        }
    }
}
