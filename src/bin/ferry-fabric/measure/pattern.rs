//! Bytes that both ends can work out, and that differ in every word of every transfer.

const WORD: usize = size_of::<u64>();
/// Odd, and with its bits well mixed: 2⁶⁴ over the golden ratio.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn word(seed: u64, index: usize) -> [u8; WORD] {
    seed.wrapping_add(STEP.wrapping_mul(index as u64)).to_le_bytes()
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, tail) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, it)| *it = word(seed, index));
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

/// Says where the bytes are not those of [`fill`].
pub fn verify(bytes: &[u8], seed: u64) -> Result<(), String> {
    let words = bytes.as_chunks().0.iter().enumerate();
    let sound = WORD * words.take_while(|&(index, it)| *it == word(seed, index)).count();
    match (sound..bytes.len()).find(|&at| bytes[at] != word(seed, at / WORD)[at % WORD]) {
        Some(at) => Err(format!("byte {at} of {} is not the one that was sent", bytes.len())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_bit_is_found() {
        let mut bytes = [0; 29];
        fill(&mut bytes, 7);
        assert_eq!(verify(&bytes, 7), Ok(()));
        assert!(verify(&bytes, 8).is_err() && verify(&bytes[WORD..], 7).is_err());
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(verify(&damaged, 7).unwrap_err().starts_with(&format!("byte {} of", bit / 8)));
        }
    }
}
