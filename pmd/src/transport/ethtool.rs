//! The counters of an interface's driver, as `ethtool -S` shows them.
#![expect(unsafe_code, reason = "the ethtool ioctl has no safe wrapper")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const GET_SET_INFO: u32 = 0x37;
const STATS_SET: u32 = 1;
const NAME_LEN: usize = 32;
/// The kernel writes as many counters as the driver has at that moment, whatever room it is told of.
/// Adding queues adds some between two calls, so there is room for far more than any driver has.
const MOST_COUNTERS: usize = 1 << 16;

#[repr(C)]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    command: *mut u8,
    padding: [u8; 16],
}

pub(super) fn statistics(
    socket: BorrowedFd<'_>,
    name: [u8; libc::IFNAMSIZ],
) -> io::Result<Vec<(String, u64)>> {
    let ask = |header: &[u32], room: usize| {
        let mut buffer = vec![0; size_of_val(header) + room];
        buffer
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(header)
            .for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        let mut request = Request { name, command: buffer.as_mut_ptr(), padding: [0; 16] };
        // SAFETY: `request` is an `ifreq`, and each caller gives room for all that its command writes.
        match unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as libc::Ioctl, &raw mut request)
        } {
            0 => Ok(buffer),
            _ => Err(io::Error::last_os_error()),
        }
    };
    let word = |buffer: &[u8], index: usize| u32::from_ne_bytes(buffer.as_chunks().0[index]);

    let [mask_low, mask_high] =
        if cfg!(target_endian = "little") { [1 << STATS_SET, 0] } else { [0, 1 << STATS_SET] };
    let count = word(&ask(&[GET_SET_INFO, 0, mask_low, mask_high], 4)?, 4);
    if count as usize > MOST_COUNTERS / 2 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let names = ask(&[GET_STRINGS, STATS_SET, count], MOST_COUNTERS * NAME_LEN)?;
    let values = ask(&[GET_STATS, count], MOST_COUNTERS * size_of::<u64>())?;
    if (word(&names, 2), word(&values, 1)) != (count, count) {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let names = names[12..]
        .chunks(NAME_LEN)
        .map(|name| String::from_utf8_lossy(name).trim_end_matches('\0').to_owned());
    let values = values[8..].as_chunks().0.iter().map(|&value| u64::from_ne_bytes(value));
    Ok(names.zip(values).take(count as usize).collect())
}
