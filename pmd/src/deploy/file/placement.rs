//! `[workers]`: which worker polls which queue, and on which CPU.

use super::keys::LAST_CPU;
use super::node::{Located, Node};
use super::port::PortDraft;
use super::streams::StreamGroup;
use crate::deploy::summary::counted;
use crate::plan::PortPlan;
use crate::{Config, Error, QueueId, WorkerConfig, cpu_quota, node_of_cpu};

/// One worker's CPUs, and the indexes of its stream groups.
type PlacedWorker = (Vec<usize>, Vec<usize>);

/// Puts the workers into `config`. Returns the forward that each of their streams belongs to.
pub(super) fn place(
    workers: Option<Node<'_>>,
    groups: &[StreamGroup],
    drafts: &[PortDraft<'_>],
    ports: &[PortPlan],
    allowed: &[usize],
    config: &mut Config,
) -> Located<Vec<Vec<usize>>> {
    let setting = |key| workers?.get(key);
    let placed = match (setting("place"), setting("cpus")) {
        (Some(_), Some(cpus)) => {
            return cpus.refuse_key("`place` names the CPUs already", "leave one of the two out");
        }
        (Some(place), None) => by_hand(place, groups, drafts, allowed)?,
        (None, chosen) => {
            let by_default = || Ok(default_cpus(allowed, cpu_quota()));
            let cpus = chosen.map_or_else(by_default, |node| cpus(node, allowed))?;
            let cpus: Vec<_> = cpus.into_iter().map(|cpu| (cpu, node_of_cpu(cpu))).collect();
            let nodes: Vec<_> = ports.iter().map(|port| port.driver.node(&port.args)).collect();
            let near: Vec<_> = groups.iter().map(|group| nodes[group.queue.port]).collect();
            automatically(&near, &cpus)
        }
    };
    let mut owners = Vec::new();
    for (cpus, own) in placed {
        let (streams, forwards) =
            own.iter().flat_map(|&group| groups[group].streams.clone()).unzip();
        config.workers.push(WorkerConfig { cpus, streams });
        owners.push(forwards);
    }
    Ok(owners)
}

/// The first CPU tends to take the system's interrupts, and workers beyond the CPU quota are throttled.
fn default_cpus(allowed: &[usize], quota: Option<f64>) -> Vec<usize> {
    let cpus = allowed.iter().copied().skip(usize::from(allowed.len() > 1));
    let is_within_quota =
        |&(nth, _): &(usize, _)| nth == 0 || quota.is_none_or(|quota| (nth + 1) as f64 <= quota);
    cpus.enumerate().take_while(is_within_quota).map(|(_, cpu)| cpu).collect()
}

/// Gives each stream group to the least loaded CPU of the NUMA node that it is `near`.
fn automatically(near: &[Option<u32>], cpus: &[(usize, Option<u32>)]) -> Vec<PlacedWorker> {
    let mut placed: Vec<PlacedWorker> =
        cpus.iter().map(|&(cpu, _)| (vec![cpu], Vec::new())).collect();
    for (group, node) in near.iter().enumerate() {
        let best = placed
            .iter_mut()
            .zip(cpus)
            .min_by_key(|((_, groups), (_, own))| (node.is_some() && own != node, groups.len()));
        best.into_iter().for_each(|((_, groups), _)| groups.push(group));
    }
    placed.retain(|(_, groups)| !groups.is_empty());
    placed
}

fn by_hand(
    place: Node<'_>,
    groups: &[StreamGroup],
    ports: &[PortDraft<'_>],
    allowed: &[usize],
) -> Located<Vec<PlacedWorker>> {
    let name = |queue: QueueId| format!("{}:{}", ports[queue.port].entry.name, queue.queue);
    let (mut placed, mut is_placed) = (Vec::new(), vec![false; groups.len()]);
    for worker in place.items() {
        let mut own = Vec::new();
        for node in worker.items_of("queues") {
            let (port, queue) = queues(node, ports)?;
            let is_named =
                |id: QueueId| id.port == port && queue.is_none_or(|queue| queue == id.queue);
            let named: Vec<_> =
                (0..groups.len()).filter(|&group| is_named(groups[group].queue)).collect();
            if named.is_empty() {
                return node.refuse(
                    format!("nothing is received from port `{}`", ports[port].entry.name),
                    "list the queues that a forward has in `from`; its worker does the sending",
                );
            }
            for group in named {
                if std::mem::replace(&mut is_placed[group], true) {
                    let cause = format!("queue `{}` is polled twice", name(groups[group].queue));
                    return node.refuse(cause, "give it to one worker");
                }
                own.push(group);
            }
        }
        if own.is_empty() {
            return Err(worker.required("queues").invalid("at least one queue"));
        }
        placed.push((cpus(worker.required("cpus"), allowed)?, own));
    }
    let Some(group) = is_placed.iter().position(|is_placed| !is_placed) else { return Ok(placed) };
    let port = ports[groups[group].queue.port].node;
    port.get("queues").unwrap_or(port).refuse(
        format!("queue `{}` is never polled", name(groups[group].queue)),
        "add it to the `queues` of a worker in `place`",
    )
}

/// A port, and one of its queues or all.
fn queues(node: Node<'_>, ports: &[PortDraft<'_>]) -> Located<(usize, Option<u16>)> {
    let (text, names) =
        (node.text().unwrap_or_default(), ports.iter().map(|port| port.entry.name.as_str()));
    let numbered = text.rsplit_once(':').filter(|_| names.clone().all(|name| name != text));
    let (name, number) = numbered.map_or((text, None), |(name, number)| (name, Some(number)));
    let port = names.clone().position(|known| known == name);
    let port = port.ok_or_else(|| {
        node.error(Error::config(format!("unknown port `{name}`")).with_choices(name, names))
    })?;
    let (Some(number), count) = (number, ports[port].queues) else { return Ok((port, None)) };
    match number.parse() {
        Ok(queue) if queue < count => Ok((port, Some(queue))),
        _ => {
            let cause = format!("port `{name}` has {}", counted(count.into(), "queue"));
            node.refuse(cause, "they count from 0")
        }
    }
}

fn cpus(node: Node<'_>, allowed: &[usize]) -> Located<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in node.items() {
        let listed = item.number().map(|cpu| vec![cpu]).or_else(|| cpu_list(item.text()?));
        for cpu in
            listed.ok_or_else(|| item.invalid("CPUs and ranges of them, such as \"2-3,6\""))?
        {
            if !allowed.contains(&cpu) {
                let cause = format!("CPU {cpu} is not allowed for this process");
                return item.refuse(cause, format!("choose from {allowed:?}"));
            } else if !cpus.contains(&cpu) {
                cpus.push(cpu);
            }
        }
    }
    if cpus.is_empty() { Err(node.invalid("at least one CPU")) } else { Ok(cpus) }
}

fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let ranges: Vec<_> = crate::parse_ranges(text, LAST_CPU as usize)
        .map(|ends| ends.map(|(first, last)| first..=last).filter(|range| !range.is_empty()))
        .collect::<Option<_>>()?;
    Some(ranges.into_iter().flatten().take(2 * LAST_CPU as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_go_to_their_own_node_while_it_has_a_cpu() {
        let cpus = [(2, Some(0)), (3, Some(0)), (10, Some(1)), (11, Some(1))];
        let placed = automatically(&[Some(1), Some(1), Some(1), None, Some(7)], &cpus);
        assert_eq!(
            placed,
            [(vec![2], vec![3]), (vec![3], vec![4]), (vec![10], vec![0, 2]), (vec![11], vec![1])]
        );
    }

    #[test]
    fn by_default_workers_leave_the_first_cpu_and_stay_within_a_quota() {
        assert_eq!(default_cpus(&[4], None), [4]);
        assert_eq!(default_cpus(&[4, 5, 6, 9], None), [5, 6, 9]);
        assert_eq!(default_cpus(&[4, 5, 6, 9], Some(2.5)), [5, 6]);
        assert_eq!(default_cpus(&[4, 5, 6, 9], Some(0.5)), [5]);
    }
}
