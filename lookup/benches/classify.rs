//! Classifies keys in bursts of 32. `ci/bench` runs this beside `ci/peers/classify.c`, on the same files of rules and
//! keys. Both print millions of keys a second, the seconds to build, the bytes taken and a digest of the answers.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use pollmode_lookup::{Classifier, ClassifierRule, IpNet};
use pollmode_mbuf::header::{FiveTuple, FlowKey};

const BURST: usize = 32;

/// The lines of a file, each of `N` numbers.
fn read<const N: usize>(path: &str) -> Vec<[u32; N]> {
    let text = std::fs::read_to_string(path).expect("the file can be read");
    let numbers = text.split_whitespace().map(|word| word.parse().expect("it has only numbers"));
    numbers.collect::<Vec<_>>().as_chunks().0.to_vec()
}

fn rule(line: [u32; 9]) -> ClassifierRule {
    let prefix = |at: usize| IpNet::new_assert(Ipv4Addr::from(line[at]).into(), line[at + 1] as u8);
    let ports = |at: usize| line[at] as u16..=line[at + 1] as u16;
    let rule = ClassifierRule::default().source(prefix(0)).destination(prefix(2));
    let rule = rule.source_ports(ports(4)).destination_ports(ports(6));
    if line[8] == 0 { rule } else { rule.protocol(line[8] as u8) }
}

fn key(line: [u32; 5]) -> FlowKey {
    let end = |at: usize| (Ipv4Addr::from(line[at]), line[at + 2] as u16).into();
    FiveTuple { source: end(0), destination: end(1), protocol: line[4] as u8 }.into()
}

fn main() {
    let [_, rules, keys] = &std::env::args().collect::<Vec<_>>()[..] else {
        return eprintln!("this takes files of rules and of keys; run `ci/bench classify`");
    };
    let rules: Vec<_> = read(rules).into_iter().map(rule).zip(1_u32..).collect();
    let keys: Vec<_> = read(keys).into_iter().map(key).collect();

    let start = Instant::now();
    let classifier = Classifier::new(rules).expect("the rules are valid");
    let build = start.elapsed().as_secs_f64();

    let mut answers = vec![0; keys.len()];
    let (start, mut passes) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(300) {
        for (keys, answers) in black_box(&keys).chunks(BURST).zip(answers.chunks_mut(BURST)) {
            let matches = classifier.lookup(keys);
            for (answer, value) in answers.iter_mut().zip(matches.iter()) {
                *answer = value.copied().unwrap_or(0);
            }
        }
        black_box(&mut answers);
        passes += 1;
    }
    let rate = (passes * keys.len()) as f64 / start.elapsed().as_secs_f64() / 1e6;
    let digest =
        answers.iter().fold(0_u32, |digest, &each| digest.wrapping_mul(31).wrapping_add(each));
    println!("Classifier {rate:.2} {build:.4} {} {digest:08x}", classifier.memory());
}
