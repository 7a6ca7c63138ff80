//! Software RSS: from packets to hashes, and through the redirection table to queues.

use pollmode_mbuf::header::{FlowKey, Layout, protocol};
use pollmode_mbuf::{Burst, Flags};

use crate::batch::fill_from;
use crate::config::MAX_TABLE_SIZE;
use crate::symmetric::SymmetricHash;
use crate::{Block, RssConfig, RssError, RssFields, Toeplitz};

/// Packets hashed in one go.
const BATCH: usize = 32;
/// Where plain IPv4 has its protocol, and its addresses with the ports after them.
const PLAIN_PROTOCOL: usize = 23;
const PLAIN_ADDRESSES: usize = 26;

/// RSS in software. Unless it is symmetric, it gives the results that a device would.
#[derive(Clone, Debug)]
pub struct SoftRss {
    function: Function,
    fields: RssFields,
    /// Which bits of the ports count in TCP and in UDP over IPv4, if those get a hash. UDP's number is the odd one.
    port_masks: [Option<u32>; 2],
    /// Repeated to the greatest size, so that a hash indexes it with no check.
    table: Box<[u16; MAX_TABLE_SIZE]>,
}

#[derive(Clone, Debug)]
enum Function {
    Toeplitz(Toeplitz),
    Symmetric(SymmetricHash),
}

impl SoftRss {
    /// Prepares `config` for a port with `queues` receive queues.
    pub fn new(config: &RssConfig, queues: u16) -> Result<Self, RssError> {
        let table = config.effective_table(queues)?;
        Ok(Self {
            function: if config.symmetric {
                Function::Symmetric(SymmetricHash::new(&config.key))
            } else {
                Function::Toeplitz(Toeplitz::new(&config.key))
            },
            fields: config.fields,
            port_masks: [protocol::TCP, protocol::UDP].map(|protocol| {
                let mut key = FlowKey::default();
                (key.family, key.protocol, key.ports) = (FlowKey::IPV4, protocol, [u8::MAX; 4]);
                ports_to_hash(config.fields, &key).map(u32::from_ne_bytes)
            }),
            table: Box::new(std::array::from_fn(|entry| table[entry % table.len()])),
        })
    }

    /// Sets the hash of each packet that has one, from position `from` on, and clears that of the others.
    pub fn set_hashes(&self, burst: &mut Burst, from: usize) {
        let mut done = from;
        while done < burst.len() && self.hash_plain_ipv4(burst, done) {
            done += BATCH;
        }
        if done < burst.len() {
            self.set_hashes_over(burst, done, |_| Some(self.fields));
        }
    }

    /// Hashes the batch from position `from` on, if all its packets are plain IPv4 and get a hash.
    #[inline(always)]
    fn hash_plain_ipv4(&self, burst: &mut Burst, from: usize) -> bool {
        let (batch, mut blocks) =
            (&burst[from..burst.len().min(from + BATCH)], [Block::default(); BATCH]);
        if !fill_from(batch, &mut blocks, |packet, block| {
            self.read_plain_ipv4(packet.data(), block)
        }) {
            return false;
        }
        let (blocks, mut hashes) = (&blocks[..batch.len()], [0; BATCH]);
        match &self.function {
            Function::Toeplitz(toeplitz) => toeplitz.accumulate(0, blocks, &mut hashes),
            Function::Symmetric(function) => {
                let each = hashes.iter_mut().zip(blocks);
                each.for_each(|(hash, block)| *hash = (function.of_ipv4(block) >> 32) as u32);
            }
        }
        burst.set_hashes(from, &hashes);
        true
    }

    /// Writes what is hashed of `frame` to `block`, if it is plain IPv4 and gets a hash.
    #[inline(always)]
    fn read_plain_ipv4(&self, frame: &[u8], block: &mut Block) -> bool {
        if let Some(frame) = Layout::plain_ipv4(frame)
            && let Some(mask) = self.port_masks[usize::from(frame[PLAIN_PROTOCOL]) % 2]
        {
            let (addresses, ports) = frame[PLAIN_ADDRESSES..][..12].split_at(8);
            let ports = u32::from_ne_bytes(ports.try_into().expect("four are left")) & mask;
            block[..8].copy_from_slice(addresses);
            block[8..].copy_from_slice(&ports.to_ne_bytes());
            return true;
        }
        false
    }

    /// Sets hashes over the fields that `fields_of` gives for a packet's position after `from`. With none, it is left alone.
    #[inline(always)]
    pub(crate) fn set_hashes_over(
        &self,
        burst: &mut Burst,
        from: usize,
        fields_of: impl Fn(usize) -> Option<RssFields>,
    ) {
        // A child's ring would lose the parse, so it is used if rules have made it, and not made here.
        let (packets, parsed) = burst.split_if_parsed();
        for (start, batch) in (0..).step_by(BATCH).zip(packets[from..].chunks_mut(BATCH)) {
            // One column for each block of input. Zeros add nothing to a Toeplitz hash, so shorter
            // inputs need no special case, and a batch without IPv6 needs only the first column.
            let mut columns = [[Block::default(); BATCH]; Toeplitz::BLOCKS];
            let (mut hashes, mut hashed, mut columns_used) = ([0; BATCH], [false; BATCH], 0);
            for (row, packet) in (0..BATCH).zip(batch.iter_mut()) {
                let Some(fields) = fields_of(start + row) else { continue };
                let position = from + start + row;
                let read_key;
                let key =
                    if let Some(parsed) = parsed.filter(|all| all.layout(position).is_datagram()) {
                        &parsed.keys()[position]
                    } else {
                        packet.gather_headers();
                        read_key = key_of(packet.data());
                        &read_key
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
                    columns_used = columns_used.max(1);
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
        hash.map_or(0, |hash| self.table[hash as usize % MAX_TABLE_SIZE])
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
#[inline(always)]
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
