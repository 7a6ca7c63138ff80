use pollmode::{App, Mbuf, Worker};

fn use_after_sending(packet: Mbuf, worker: &mut Worker) -> usize {
    worker.send(0, packet);
    packet.len()
}

fn keep_a_view_across_a_resize(packet: &mut Mbuf) {
    let mut headers = packet.parse().unwrap();
    let ip = headers.ipv4_mut().unwrap();
    packet.pop_vlan();
    ip.ttl = 1;
}

fn keep_a_view_after_sending(mut packet: Mbuf, worker: &mut Worker) -> bool {
    let headers = packet.parse().unwrap();
    worker.reply(packet);
    headers.is_fragment()
}

fn lend_the_worker_to_another_thread(app: &mut App) {
    app.stage(|_, worker| drop(std::thread::spawn(move || worker.count("elsewhere", 1))));
}

fn main() {}
