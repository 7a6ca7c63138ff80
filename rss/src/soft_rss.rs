//! Software RSS: from packets to hashes, and through the redirection table to queues.

use pollmode_mbuf::header::ether_type::{MPLS, MPLS_MULTICAST, PPPOE_SESSION};
use pollmode_mbuf::header::{FlowKey, Layout, Network, protocol};
use pollmode_mbuf::{Burst, Flags, Mbuf};

use crate::batch::fill_from;
use crate::config::MAX_TABLE_SIZE;
use crate::symmetric::SymmetricHash;
use crate::{Block, RssConfig, RssError, RssFields, RssFunction, RssOnly, RssOptions, Toeplitz};

/// Packets hashed in one go.
const BATCH: usize = 32;
/// Where plain IPv4 has its protocol, and its addresses with the ports after them.
const PLAIN_PROTOCOL: usize = 23;
pub(crate) const PLAIN_ADDRESSES: usize = 26;

/// RSS in software. Unless it is symmetric, it gives the results that a device would.
#[derive(Clone, Debug)]
pub struct SoftRss {
    toeplitz: Toeplitz,
    symmetric: SymmetricHash,
    hashing: Hashing,
    /// Which bits of the ports count in TCP and in UDP over IPv4, if those get a hash. UDP's number is the odd one.
    port_masks: [Option<u32>; 2],
    /// Repeated to the greatest size, so that a hash indexes it with no check.
    table: Box<[u16; MAX_TABLE_SIZE]>,
}

/// What is hashed of a packet, and by which function.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hashing {
    pub(crate) fields: RssFields,
    pub(crate) is_symmetric: bool,
    pub(crate) options: RssOptions,
}

impl SoftRss {
    /// Prepares `config` for a port with `queues` receive queues.
    pub fn new(config: &RssConfig, queues: u16) -> Result<Self, RssError> {
        let table = config.effective_table(queues)?;
        let RssConfig { fields, symmetric: is_symmetric, options, .. } = *config;
        Ok(Self {
            toeplitz: Toeplitz::new(&config.key),
            symmetric: SymmetricHash::new(&config.key),
            hashing: Hashing { fields, is_symmetric, options },
            port_masks: [protocol::TCP, protocol::UDP].map(|protocol| {
                let mut key = FlowKey::default();
                (key.family, key.protocol, key.ports) = (FlowKey::IPV4, protocol, [u8::MAX; 4]);
                ports_to_hash(fields, &key).map(u32::from_ne_bytes)
            }),
            table: Box::new(std::array::from_fn(|entry| table[entry % table.len()])),
        })
    }

    /// Sets the hash of each packet that has one, from position `from` on, and clears that of the others.
    pub fn set_hashes(&self, burst: &mut Burst, from: usize) {
        let hashing = self.hashing;
        if hashing.options != RssOptions::default() {
            return self.set_hashes_with_options(burst, from);
        }
        let mut done = from;
        while done < burst.len() && self.hash_plain_ipv4(burst, done) {
            done += BATCH;
        }
        if done < burst.len() {
            // As a constant, the options need no test for each packet.
            let hashing = Hashing { options: RssOptions::default(), ..hashing };
            self.set_hashes_over(burst, done, |_| Some(hashing));
        }
    }

    #[inline(never)]
    fn set_hashes_with_options(&self, burst: &mut Burst, from: usize) {
        for packet in &mut burst.split_if_parsed().0[from..] {
            self.set_hash_with_options(packet, self.hashing);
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
        if self.hashing.is_symmetric {
            let each = hashes.iter_mut().zip(blocks);
            each.for_each(|(hash, block)| *hash = (self.symmetric.of_ipv4(block) >> 32) as u32);
        } else {
            self.toeplitz.accumulate(0, blocks, &mut hashes);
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

    /// Sets hashes in the way that `hashing_of` gives for a packet's position after `from`. With none, it is left alone.
    #[inline(always)]
    pub(crate) fn set_hashes_over(
        &self,
        burst: &mut Burst,
        from: usize,
        hashing_of: impl Fn(usize) -> Option<Hashing>,
    ) {
        // A child's ring would lose the parse, so it is used if rules have made it, and not made here.
        let (packets, parsed) = burst.split_if_parsed();
        for (start, batch) in (0..).step_by(BATCH).zip(packets[from..].chunks_mut(BATCH)) {
            // One column for each block of input. Zeros add nothing to a Toeplitz hash, so shorter
            // inputs need no special case, and a batch without IPv6 needs only the first column.
            let mut columns = [[Block::default(); BATCH]; Toeplitz::BLOCKS];
            let (mut hashes, mut hashed, mut columns_used) = ([0; BATCH], [false; BATCH], 0);
            for (row, packet) in (0..BATCH).zip(batch.iter_mut()) {
                let Some(hashing) = hashing_of(start + row) else { continue };
                if hashing.options != RssOptions::default() {
                    self.set_hash_with_options(packet, hashing);
                    continue;
                }
                let position = from + start + row;
                let read_key;
                let key =
                    if let Some(parsed) = parsed.filter(|all| all.layout(position).is_datagram()) {
                        &parsed.keys()[position]
                    } else {
                        packet.gather_headers();
                        read_key = key_of(packet.data(), false);
                        &read_key
                    };
                let Some(ports) = ports_to_hash(hashing.fields, key) else {
                    packet.remove_flags(Flags::HASH);
                    continue;
                };
                hashed[row] = true;
                if hashing.is_symmetric {
                    hashes[row] = (self.symmetric.of(key, ports) >> 32) as u32;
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
            for (position, column) in columns[..columns_used].iter().enumerate() {
                self.toeplitz.accumulate(position, &column[..batch.len()], &mut hashes);
            }
            for ((packet, hash), hashed) in batch.iter_mut().zip(hashes).zip(hashed) {
                if hashed {
                    packet.set_hash(hash);
                }
            }
        }
    }

    #[inline(never)]
    fn set_hash_with_options(&self, packet: &mut Mbuf, hashing: Hashing) {
        packet.gather_headers();
        match self.hash_of(key_of(packet.data(), hashing.options.inner), hashing) {
            Some(hash) => packet.set_hash(hash),
            None => packet.remove_flags(Flags::HASH),
        }
    }

    /// The queue of the whole packets that have this `key`.
    pub fn queue_of(&self, key: FlowKey) -> u16 {
        self.queue(self.hash_of_key(key))
    }

    pub(crate) fn hash_of_key(&self, key: FlowKey) -> Option<u32> {
        self.hash_of(key, self.hashing)
    }

    /// If fragments are to go with their connections, as in symmetric RSS, whether those are the innermost ones.
    pub fn follows_fragments(&self) -> Option<bool> {
        self.hashing.is_symmetric.then_some(self.hashing.options.inner)
    }

    #[inline]
    fn hash_of(&self, mut key: FlowKey, hashing: Hashing) -> Option<u32> {
        let RssOptions { only, function, .. } = hashing.options;
        let mut ports = ports_to_hash(hashing.fields, &key)?;
        let address_len = if key.family == FlowKey::IPV4 { 4 } else { 16 };
        let (source_port, destination_port) = ports.split_at_mut(2);
        if function == RssFunction::SymmetricToeplitz && !hashing.is_symmetric {
            let addresses = key.source.iter_mut().zip(&mut key.destination);
            for (one, other) in addresses.chain(source_port.iter_mut().zip(&mut *destination_port))
            {
                (*one, *other) = (*one ^ *other, *one ^ *other);
            }
        }
        let (l3, l4) = (RssOnly::L3_SRC | RssOnly::L3_DST, RssOnly::L4_SRC | RssOnly::L4_DST);
        // Each with whether it is left out.
        let parts = [
            (&mut key.source[..address_len], only & l3 == RssOnly::L3_DST),
            (&mut key.destination[..address_len], only & l3 == RssOnly::L3_SRC),
            (source_port, only & l4 == RssOnly::L4_DST),
            (destination_port, only & l4 == RssOnly::L4_SRC),
        ];
        let (mut blocks, mut len) = ([Block::default(); Toeplitz::BLOCKS], 0);
        for (part, is_left_out) in parts {
            if is_left_out {
                part.fill(0);
            } else {
                blocks.as_flattened_mut()[len..len + part.len()].copy_from_slice(part);
                len += part.len();
            }
        }
        let mut hash = [0];
        if hashing.is_symmetric {
            hash[0] = (self.symmetric.of(&key, ports) >> 32) as u32;
        } else if function == RssFunction::SimpleXor {
            let words = blocks.as_flattened().as_chunks().0.iter();
            hash[0] = words.fold(0, |all, &word| all ^ u32::from_be_bytes(word));
        } else {
            for (position, block) in blocks[..len.div_ceil(size_of::<Block>())].iter().enumerate() {
                self.toeplitz.accumulate(position, std::slice::from_ref(block), &mut hash);
            }
        }
        Some(hash[0])
    }

    /// The queue that a packet with this hash belongs to.
    #[inline]
    pub fn queue(&self, hash: Option<u32>) -> u16 {
        hash.map_or(0, |hash| self.table[hash as usize % MAX_TABLE_SIZE])
    }
}

/// The key as a card would hash it: a fragment has no ports, and a packet whose lengths are wrong is hashed too.
#[inline(always)]
fn key_of(frame: &[u8], inner: bool) -> FlowKey {
    match Layout::parse(frame) {
        Some(Layout { network: Some(network), .. }) if !inner => key_at(frame, network),
        Some(
            Layout { network: Some(_), .. }
            | Layout { ether_type: MPLS | MPLS_MULTICAST | PPPOE_SESSION, .. },
        ) => carried_key(frame, inner),
        _ => FlowKey::default(),
    }
}

#[inline(always)]
pub(crate) fn key_at(frame: &[u8], network: Network) -> FlowKey {
    let mut key = FlowKey::default();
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

/// The key of the first IP header, behind any labels or PPP, or else of the `innermost`.
#[inline(never)]
fn carried_key(frame: &[u8], innermost: bool) -> FlowKey {
    let Some(layout) = Layout::parse(frame) else { return FlowKey::default() };
    let carried = layout.encapsulations(frame).filter_map(|tunnel| tunnel.inner?.network);
    let mut networks = layout.network.into_iter().chain(carried);
    let network = if innermost { networks.last() } else { networks.next() };
    network.map_or_else(FlowKey::default, |network| key_at(frame, network))
}

/// The ports to hash after the addresses, or zeros. There are none if the packet gets no hash.
#[inline(always)]
pub(crate) fn ports_to_hash(fields: RssFields, key: &FlowKey) -> Option<[u8; 4]> {
    let fields = fields.over(key.version()?);
    let wants_ports = match key.protocol {
        protocol::UDP => fields.intersects(RssFields::UDP),
        protocol::TCP => fields.intersects(RssFields::TCP),
        _ => false,
    };
    if wants_ports { Some(key.ports) } else { fields.intersects(RssFields::IP).then_some([0; 4]) }
}
