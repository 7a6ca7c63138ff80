//! Holding names that users depend on to their listings in `ci/surface/`.

use std::collections::BTreeSet;
use std::fs::{self, File};

/// Fails unless `entries` are exactly those that `listing` has under `section`.
///
/// With `POLLMODE_RECORD` set, new entries are added first. None is ever removed.
#[track_caller]
pub fn check(listing: &str, section: &str, entries: impl IntoIterator<Item = String>) {
    let path = format!("{}/../surface/{listing}.txt", env!("CARGO_MANIFEST_DIR"));
    let turn = File::open(&path).unwrap();
    turn.lock().unwrap();
    let prefix = format!("{section}: ");
    let found: BTreeSet<_> = entries.into_iter().map(|entry| format!("{prefix}{entry}")).collect();
    let mut listed: BTreeSet<_> =
        fs::read_to_string(&path).unwrap().lines().map(String::from).collect();
    if std::env::var_os("POLLMODE_RECORD").is_some() {
        listed.extend(found.clone());
        fs::write(&path, listed.iter().flat_map(|line| [line, "\n"]).collect::<String>()).unwrap();
    }
    listed.retain(|line| line.starts_with(&prefix));
    let [gone, new] = [listed.difference(&found), found.difference(&listed)].map(Vec::from_iter);
    assert!(gone.is_empty(), "these have gone, and users depend on them: {gone:#?}");
    assert!(
        new.is_empty(),
        "if these are meant to last, run this with POLLMODE_RECORD=1: {new:#?}"
    );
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
