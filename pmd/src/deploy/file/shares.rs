//! `weights`, `standby` and `return_after` of a `[[forward]]`.

use std::time::Duration;

use super::forward::End;
use super::node::{Located, Node};
use super::value_type::ValueType;
use crate::plan::Share;
use crate::worker::hash_name;

const WEIGHT: ValueType = ValueType::Number(1, 1000);
/// A link that flaps is mostly down again by then.
const RETURN_AFTER: Duration = Duration::from_secs(5);

/// Refuses what could have no effect. `outputs` has the standbys too, and `hashed` the ports that share connections.
pub(super) fn check(forward: Node<'_>, outputs: &[End<'_>], hashed: &[End<'_>]) -> Located<()> {
    let given = ["weights", "standby", "return_after"].into_iter().find_map(|key| forward.get(key));
    if let Some(node) = given.filter(|_| hashed.is_empty()) {
        return node.refuse_key(
            format!(
                "`{}` has no effect, since this forward shares no connections between outputs",
                node.key
            ),
            "give it a `from`, several outputs and no `spread = \"copy\"`, or leave this out",
        );
    }
    for (nth, &(port, node)) in outputs.iter().enumerate() {
        if outputs[..nth].iter().any(|&(earlier, _)| earlier == port) {
            return node.refuse("this standby is in `to` too", "name it once");
        }
    }
    for weight in forward.get("weights").map(Node::entries).unwrap_or_default() {
        if !hashed.iter().any(|(_, name)| name.text() == Some(weight.key)) {
            let cause =
                format!("`{}` is no output of this forward that shares connections", weight.key);
            return weight.refuse_key(cause, "name one of several that it sends to");
        }
        WEIGHT.check(weight)?;
    }
    Ok(())
}

/// The share of the port `name`, as an output of `forward`.
pub(super) fn read(forward: Node<'_>, name: &str) -> Located<Share> {
    let delay = forward
        .get("return_after")
        .map(|node| node.parse::<humantime::Duration>("a time, such as \"30s\" or \"0s\""));
    Ok(Share {
        name_hash: hash_name(name),
        weight: forward.get("weights").and_then(|weights| weights.get(name)?.number()).unwrap_or(1),
        is_standby: forward.items_of("standby").iter().any(|standby| standby.text() == Some(name)),
        return_after: delay.transpose()?.map_or(RETURN_AFTER, Into::into),
    })
}
