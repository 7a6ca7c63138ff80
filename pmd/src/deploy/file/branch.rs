//! The keys of a `[[forward]]` that choose its packets, and those that change them.

use super::node::{Located, Node};
use crate::Error;
use crate::flow::{Filter, FilterError};
use crate::plan::{Branch, Edits, Spread};

const ONE_WAY_KEYS: [&str; 3] = ["decapsulate", "pop_vlan", "push_vlan"];
const OTHER_KEYS: [&str; 4] = ["match", "copy", "sample", "truncate"];

/// The branch of the forward at `index`, without its outputs.
pub(super) fn read(forward: Node<'_>, index: usize) -> Located<Branch> {
    let first_of = |keys: &[&str]| {
        keys.iter()
            .find_map(|key| forward.get(key).filter(|node| node.value().as_bool() != Some(false)))
    };
    if let Some(node) = first_of(&ONE_WAY_KEYS).filter(|_| forward.switch("bidirectional", false)) {
        let cause = format!(
            "`{}` would be done in both directions, and not undone on the way back",
            node.key
        );
        return node.refuse_key(cause, "write a forward for each direction");
    }
    if let Some(node) = first_of(&OTHER_KEYS)
        .or(first_of(&ONE_WAY_KEYS))
        .filter(|_| forward.items_of("from").is_empty())
    {
        let cause = format!("`{}` has no effect, since this forward receives nothing", node.key);
        return node.refuse_key(cause, "give it a `from`, or leave this out");
    }
    Ok(Branch {
        forward: index,
        filter: forward.get("match").map(filter).transpose()?,
        is_copy: forward.switch("copy", false),
        sample: forward.get("sample").and_then(Node::number).filter(|&one_in| one_in > 1),
        edits: Edits {
            decapsulates: forward.switch("decapsulate", false),
            pops_vlan: forward.switch("pop_vlan", false),
            pushed_vlan: forward.get("push_vlan").and_then(Node::number),
            snaplen: forward.get("truncate").and_then(Node::number),
        },
        spread: match forward.get("spread").and_then(Node::text) {
            Some("copy") => Spread::Copy,
            Some("inner_hash") => Spread::InnerHash,
            _ => Spread::Hash,
        },
        outputs: Vec::new(),
    })
}

fn filter(node: Node<'_>) -> Located<Filter> {
    // An unset variable must not turn a narrow match into one for everything.
    let Some(text) = node.text().filter(|text| !text.trim().is_empty()) else {
        return node.refuse("the match is empty", "leave it out to take every packet");
    };
    text.parse()
        .map_err(|error: FilterError| node.error_within(error.span.clone(), Error::config(error)))
}
