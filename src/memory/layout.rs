//! Finds the mappings around a buffer in `/proc/self/maps`.

use std::io::BufRead;
use std::ops::Range;

/// Where some pages lie.
#[derive(Debug, PartialEq, Eq)]
pub enum Site {
    Private(Surroundings),
    /// In this mapping, which is shared or a file's: another process can take such pages away with no event.
    Foreign(Range<usize>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Surroundings {
    /// The whole mappings that hold the pages.
    pub holders: Range<usize>,
    /// Where, within the pages, one mapping ends and the next begins.
    pub seams: Vec<usize>,
    /// The holders, and every mapping that `mprotect` could join to them, such as the rest of a reservation.
    pub joinable: Range<usize>,
}

struct Area {
    bytes: Range<usize>,
    protection: [u8; 3],
    is_private: bool,
}

impl Area {
    fn parse(line: &[u8]) -> Option<Self> {
        // Only a name can be other than ASCII.
        let mut fields = line.utf8_chunks().next()?.valid().split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let &[read, write, execute, sharing] = fields.next()?.as_bytes() else { return None };
        let inode = fields.nth(2)?;
        let is_kernels = fields.next().is_some_and(|name| name.starts_with("[v"));
        Some(Self {
            bytes: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            protection: [read, write, execute],
            is_private: sharing == b'p' && inode == "0" && !is_kernels,
        })
    }

    /// Neighbours with equal protection are kept apart by something that `mprotect` does not change.
    fn could_join(&self, next: &Self) -> bool {
        self.is_private
            && next.is_private
            && self.bytes.end == next.bytes.start
            && self.protection != next.protection
    }
}

/// Reads no further than it must. `None` if some of the pages are not listed.
pub fn locate(mut maps: impl BufRead, pages: &Range<usize>) -> Option<Site> {
    let mut line = Vec::new();
    let mut areas = std::iter::from_fn(|| {
        line.clear();
        maps.read_until(b'\n', &mut line).ok()?;
        Area::parse(&line)
    });

    let mut area = areas.next()?;
    let mut first_joinable = area.bytes.start;
    while area.bytes.end <= pages.start {
        let next = areas.next()?;
        if !area.could_join(&next) {
            first_joinable = next.bytes.start;
        }
        area = next;
    }
    let first_holder = area.bytes.start;
    if first_holder > pages.start {
        return None;
    }

    let mut seams = Vec::new();
    while area.is_private && area.bytes.end < pages.end {
        seams.push(area.bytes.end);
        area = areas.next().filter(|next| next.bytes.start == area.bytes.end)?;
    }
    if !area.is_private {
        return Some(Site::Foreign(area.bytes));
    }
    let holders = first_holder..area.bytes.end;

    while let Some(next) = areas.next().filter(|next| area.could_join(next)) {
        area = next;
    }
    Some(Site::Private(Surroundings { holders, seams, joinable: first_joinable..area.bytes.end }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &[u8] = b"1000-3000 rw-p 00000000 00:00 0\n\
        3000-4000 rw-p 00000000 00:00 0    [heap]\n\
        4000-5000 rw-p 00000000 fe:00 77   /d\xe4ta\n\
        5000-6000 rw-s 00000000 00:01 0    /SYSV00000000 (deleted)\n\
        7000-8000 rw-p 00000000 00:00 0\n\
        8000-9000 rw-p 00000000 00:00 0\n\
        9000-a000 ---p 00000000 00:00 0\n\
        a000-c000 rw-p 00000000 00:00 0\n\
        c000-d000 ---p 00000000 00:00 0\n\
        d000-e000 r-xp 00000000 00:00 0    [vdso]\n";

    fn private(holders: Range<usize>, seams: &[usize], joinable: Range<usize>) -> Option<Site> {
        Some(Site::Private(Surroundings { holders, seams: seams.into(), joinable }))
    }

    #[test]
    fn private_pages_come_with_whatever_could_join_them() {
        assert_eq!(locate(MAPS, &(0x2000..0x4000)), private(0x1000..0x4000, &[0x3000], 0x1000..0x4000));
        assert_eq!(locate(MAPS, &(0x7000..0x8000)), private(0x7000..0x8000, &[], 0x7000..0x8000));
        assert_eq!(locate(MAPS, &(0xb000..0xc000)), private(0xa000..0xc000, &[], 0x8000..0xd000));
    }

    #[test]
    fn other_pages_are_foreign_or_not_found() {
        assert_eq!(locate(MAPS, &(0x3000..0x5000)), Some(Site::Foreign(0x4000..0x5000)));
        assert_eq!(locate(MAPS, &(0x5000..0x6000)), Some(Site::Foreign(0x5000..0x6000)));
        assert_eq!(locate(MAPS, &(0x6000..0x8000)), None);
        assert_eq!(locate(MAPS, &(0xe000..0xf000)), None);
    }
}
