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
    let keys: Vec<_> = addresses.into_iter().map(key).collect();

    let (start, mut table) = (Instant::now(), RouteTable::new()?);
    for (prefix, hop) in routes {
        table.insert(prefix, hop)?;
    }
    let loading = start.elapsed().as_secs_f64();

    let (start, mut passes, mut digest) = (Instant::now(), 0, 0_u64);
    while start.elapsed() < Duration::from_millis(500) {
        (passes, digest) = (passes + 1, 0);
        for burst in keys.chunks(BURST) {
            let sum: u32 = table.lookup(burst).iter().map(|hop| hop.unwrap_or(0)).sum();
            digest = digest.wrapping_mul(31).wrapping_add(sum.into());
        }
    }
    let rate = (passes * keys.len()) as f64 / start.elapsed().as_secs_f64() / 1e6;
    println!("{rate} {digest} {loading} {}", table.memory());
    Ok(())
}

fn key(address: IpAddr) -> FlowKey {
    let end = (address, 9).into();
    pollmode_mbuf::header::FiveTuple { source: end, destination: end, protocol: 17 }.into()
}
