//! Checking the names that users depend on against their listings in `ci/surface/`.

use std::collections::BTreeSet;
use std::fs::{self, File};

/// Fails unless `entries` are exactly those that `listing` has under `section`.
///
/// One may have gone if the changelog names it as removed. With `POLLMODE_RECORD` set, new entries are added first.
#[track_caller]
pub fn check(listing: &str, section: &str, entries: impl IntoIterator<Item = String>) {
    let path = format!("{}/../surface/{listing}.txt", env!("CARGO_MANIFEST_DIR"));
    let lock = File::open(&path).unwrap();
    lock.lock().unwrap();
    let prefix = format!("{section}: ");
    let found: BTreeSet<_> = entries.into_iter().map(|entry| format!("{prefix}{entry}")).collect();
    let mut listed: BTreeSet<_> =
        fs::read_to_string(&path).unwrap().lines().map(String::from).collect();
    let changelog = concat!(env!("CARGO_MANIFEST_DIR"), "/../../CHANGELOG.md");
    let changelog = fs::read_to_string(changelog).unwrap();
    let removed = removed_names(&changelog);
    let is_removed = |line: &str| removed.iter().any(|name| names(line, name));
    listed.retain(|line| !line.starts_with(&prefix) || found.contains(line) || !is_removed(line));
    if std::env::var_os("POLLMODE_RECORD").is_some() {
        listed.extend(found.clone());
        fs::write(&path, listed.iter().flat_map(|line| [line, "\n"]).collect::<String>()).unwrap();
    }
    listed.retain(|line| line.starts_with(&prefix));
    let [gone, new] = [listed.difference(&found), found.difference(&listed)].map(Vec::from_iter);
    assert!(
        gone.is_empty(),
        "these have gone, and CHANGELOG.md does not name them as removed: {gone:#?}"
    );
    assert!(
        new.is_empty(),
        "if these are meant to last, run this with POLLMODE_RECORD=1: {new:#?}"
    );
}

/// The names that open the items under the newest release's "Removed", as in "- `--flag`: use ...".
fn removed_names(changelog: &str) -> Vec<&str> {
    let newest = changelog.split("\n## ").nth(1).unwrap_or_default();
    let sections = newest
        .split("\n#")
        .filter_map(|section| section.trim_start_matches('#').strip_prefix(" Removed\n"));
    let items = sections.flat_map(str::lines).filter_map(|line| line.strip_prefix("- `"));
    items
        .filter_map(|item| item.split_once("`:"))
        .flat_map(|(names, _)| names.split("`, `"))
        .collect()
}

/// Whether `line` has `name` in it, and not as a part of a longer word.
fn names(line: &str, name: &str) -> bool {
    let is_in_word = |c: char| c.is_alphanumeric() || "_-".contains(c);
    line.match_indices(name).any(|(start, _)| {
        !line[..start].ends_with(is_in_word) && !line[start + name.len()..].starts_with(is_in_word)
    })
}

/// The path to every value in `value`. The keys under those named `open` are data, not format.
pub fn keys(value: &serde_json::Value, open: &[&str]) -> Vec<String> {
    let under = |name: &str, inner| -> Vec<_> {
        let below = if open.contains(&name) { Vec::new() } else { keys(inner, open) };
        let name = if name == "[]" { name.to_owned() } else { format!(".{name}") };
        if below.is_empty() {
            vec![name]
        } else {
            below.iter().map(|rest| format!("{name}{rest}")).collect()
        }
    };
    match value {
        serde_json::Value::Object(fields) => {
            fields.iter().flat_map(|(name, inner)| under(name, inner)).collect()
        }
        serde_json::Value::Array(items) => items
            .iter()
            .filter(|item| item.is_object())
            .flat_map(|item| under("[]", item))
            .collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_open_an_item_under_removed_may_go() {
        let changelog = "# Changelog\n## Next\n### Changed\n- `--rxq`: other\n### Removed\n\n\
            - `--tx`, `.memory.lock`: use `--txq`\n- Text with `--burst`: in it\n## 0.1\n### Removed\n- `--json`: no\n";
        assert_eq!(removed_names(changelog), ["--tx", ".memory.lock"]);
        assert!(names("testpmd: --tx=", "--tx") && names("key: .memory.lock", ".memory.lock"));
        assert!(!names("testpmd: --txq=", "--tx") && !names("testpmd: --tx-ip=", "--tx"));
    }
}
