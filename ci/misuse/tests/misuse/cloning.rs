use pollmode::Mbuf;

fn alias(packet: Mbuf) -> (Mbuf, Mbuf) {
    (packet.clone(), packet)
}

fn main() {}
