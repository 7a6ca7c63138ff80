//! `routes ROUTES ADDRESSES` loads a file of `PREFIX NEXT_HOP` lines, and looks up a file of addresses in bursts of 32.
//!
//! It prints millions of lookups a second, a digest of the answers, the seconds to load, and the table's bytes.
//! `ci/bench` runs it beside `ci/peers/routes.c`.

use std::error::Error;
use std::fs::read_to_string;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use pollmode_lookup::{IpNet, RouteTable};
use pollmode_mbuf::header::FlowKey;

const BURST: usize = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let [routes, addresses] =
        [1, 2].map(|nth| read_to_string(std::env::args().nth(nth).unwrap_or_default()));
    let (routes, addresses) = (routes?, addresses?);
    let route = |line: &str| {
        let (prefix, hop) = line.split_once(' ')?;
        Some((prefix.parse::<IpNet>().ok()?, hop.parse::<u32>().ok()?))
    };
    let routes: Vec<_> = routes.lines().map(route).collect::<Option<_>>().ok_or("a bad route")?;
    let addresses: Vec<_> =
        addresses.lines().map(str::parse::<IpAddr>).collect::<Result<_, _>>()?;

    let (start, mut table) = (Instant::now(), RouteTable::new()?);
    for (prefix, hop) in routes {
        table.insert(prefix, hop)?;
    }
    let loading = start.elapsed().as_secs_f64();

    let bytes: Vec<_> = addresses.iter().map(|&address| FlowKey::address(address).1).collect();
    let (rate, digest) = if addresses[0].is_ipv4() {
        let short: Vec<_> = bytes.iter().map(|&[a, b, c, d, ..]| [a, b, c, d]).collect();
        measure(&mut table, FlowKey::IPV4, &short)
    } else {
        measure(&mut table, FlowKey::IPV6, &bytes)
    };
    println!("{rate} {digest} {loading} {}", table.memory());
    Ok(())
}

/// Each burst's keys are written first, as parsing would, so that both sides read as many bytes of addresses.
fn measure<const N: usize>(
    table: &mut RouteTable,
    family: u8,
    addresses: &[[u8; N]],
) -> (f64, u64) {
    let mut keys = [FlowKey::default(); BURST];
    keys.iter_mut().for_each(|key| key.family = family);
    let (start, mut passes, mut digest) = (Instant::now(), 0, 0_u64);
    while start.elapsed() < Duration::from_millis(500) {
        (passes, digest) = (passes + 1, 0);
        for burst in addresses.chunks(BURST) {
            keys.iter_mut()
                .zip(burst)
                .for_each(|(key, address)| key.destination[..N].copy_from_slice(address));
            let sum: u32 =
                table.lookup(&keys[..burst.len()]).iter().map(|hop| hop.unwrap_or(0)).sum();
            digest = digest.wrapping_mul(31).wrapping_add(sum.into());
        }
    }
    ((passes * addresses.len()) as f64 / start.elapsed().as_secs_f64() / 1e6, digest)
}
