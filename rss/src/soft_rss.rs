//! Software RSS: from packets to hashes, and through the redirection table to queues.

use pollmode_mbuf::header::{FlowKey, Layout, protocol};
use pollmode_mbuf::{Burst, Flags};

use crate::symmetric::SymmetricHash;
use crate::{Block, RssConfig, RssError, RssFields, Toeplitz};

/// Packets hashed in one go.
const BATCH: usize = 32;

/// RSS in software. Unless it is symmetric, it gives the results that a device would.
#[derive(Clone, Debug)]
pub struct SoftRss {
    function: Function,
    fields: RssFields,
    table: Box<[u16]>,
}

#[derive(Clone, Debug)]
enum Function {
    Toeplitz(Toeplitz),
    Symmetric(SymmetricHash),
}

impl SoftRss {
    /// Prepares `config` for a port with `queues` receive queues.
    pub fn new(config: &RssConfig, queues: u16) -> Result<Self, RssError> {
        Ok(Self {
            function: if config.symmetric {
                Function::Symmetric(SymmetricHash::new(&config.key))
            } else {
                Function::Toeplitz(Toeplitz::new(&config.key))
            },
            fields: config.fields,
            table: config.effective_table(queues)?.into(),
        })
    }

    /// Sets the hash of each packet that has one, from position `from` on, and clears that of the others.
    pub fn set_hashes(&self, burst: &mut Burst, from: usize) {
        self.set_hashes_over(burst, from, |_| Some(self.fields));
    }

    /// Likewise, over the fields that `fields_of` gives for a packet's position after `from`. With none, it is left alone.
    #[inline(always)]
    pub(crate) fn set_hashes_over(
        &self,
        burst: &mut Burst,
        from: usize,
        fields_of: impl Fn(usize) -> Option<RssFields>,
    ) {
        let (packets, parsed) = burst.parse().split();
        for (start, batch) in (0..).step_by(BATCH).zip(packets[from..].chunks_mut(BATCH)) {
            // One column for each block of input. Zeros add nothing to a Toeplitz hash, so shorter
            // inputs need no special case, and a batch without IPv6 needs only the first column.
            let mut columns = [[Block::default(); BATCH]; Toeplitz::BLOCKS];
            let (mut hashes, mut hashed, mut columns_used) = ([0; BATCH], [false; BATCH], 1);
            let keys = &parsed.keys()[from + start..];
            for ((row, packet), key) in (0..BATCH).zip(batch.iter_mut()).zip(keys) {
                let Some(fields) = fields_of(start + row) else { continue };
                let other_key;
                let key = if parsed.layout(from + start + row).is_datagram() {
                    key
                } else {
                    other_key = key_of(packet.data());
                    &other_key
                };
                let Some(ports) = ports_to_hash(fields, key) else {
                    packet.remove_flags(Flags::HASH);
                    continue;
                };
                hashed[row] = true;
                if let Function::Symmetric(hash) = self.function {
                    hashes[row] = (hash.of(key, ports) >> 32) as u32;
                } else if key.family == FlowKey::IPV4 {
                    columns[0][row][..4].copy_from_slice(&key.source[..4]);
                    columns[0][row][4..8].copy_from_slice(&key.destination[..4]);
                    columns[0][row][8..].copy_from_slice(&ports);
                } else {
                    columns[0][row].copy_from_slice(&key.source[..12]);
                    columns[1][row][..4].copy_from_slice(&key.source[12..]);
                    columns[1][row][4..].copy_from_slice(&key.destination[..8]);
                    columns[2][row][..8].copy_from_slice(&key.destination[8..]);
                    columns[2][row][8..].copy_from_slice(&ports);
                    columns_used = Toeplitz::BLOCKS;
                }
            }
            if let Function::Toeplitz(toeplitz) = &self.function {
                for (position, column) in columns[..columns_used].iter().enumerate() {
                    toeplitz.accumulate(position, &column[..batch.len()], &mut hashes);
                }
            }
            for ((packet, hash), hashed) in batch.iter_mut().zip(hashes).zip(hashed) {
                if hashed {
                    packet.set_hash(hash);
                }
            }
        }
    }

    /// The queue that a packet with this hash belongs to.
    #[inline]
    pub fn queue(&self, hash: Option<u32>) -> u16 {
        hash.map_or(0, |hash| self.table[hash as usize & (self.table.len() - 1)])
    }
}

/// Which of `count` outputs the connection that `frame` belongs to gets, in both its directions. A frame that is
/// not IP gets the first.
#[inline]
pub fn share_of(frame: &[u8], count: usize) -> usize {
    let key = key_of(frame);
    let Some(ports) = ports_to_hash(RssFields::all(), &key) else { return 0 };
    ((u128::from(SymmetricHash::UNKEYED.of(&key, ports)) * count as u128) >> 64) as usize
}

/// The key as a card would hash it: a fragment has no ports, and a packet whose lengths are wrong is hashed too.
fn key_of(frame: &[u8]) -> FlowKey {
    let mut key = FlowKey::default();
    let Some(network) = Layout::parse(frame).and_then(|layout| layout.network) else { return key };
    let addresses = &frame[network.addresses()];
    if let &[a, b, c, d, e, f, g, h] = addresses {
        key.source[..4].copy_from_slice(&[a, b, c, d]);
        key.destination[..4].copy_from_slice(&[e, f, g, h]);
        key.family = FlowKey::IPV4;
    } else {
        key.source.copy_from_slice(&addresses[..16]);
        key.destination.copy_from_slice(&addresses[16..]);
        key.family = FlowKey::IPV6;
    }
    let ports = network.whole_transport().and(network.ports());
    key.ports = ports.and_then(|ports| frame.get(ports)?.try_into().ok()).unwrap_or_default();
    key.protocol = network.protocol;
    key
}

/// The ports to hash after the addresses, or zeros. There are none if the packet gets no hash.
#[inline(always)]
fn ports_to_hash(fields: RssFields, key: &FlowKey) -> Option<[u8; 4]> {
    let fields = fields.over(key.version()?);
    let wants_ports = match key.protocol {
        protocol::UDP => fields.intersects(RssFields::UDP),
        protocol::TCP => fields.intersects(RssFields::TCP),
        _ => false,
    };
    if wants_ports { Some(key.ports) } else { fields.intersects(RssFields::IP).then_some([0; 4]) }
}
