//! Keeping secrets out of the text that an error quotes, which need not be valid TOML.

/// `line` up to the value of any key that may be meant for a secret. `before` is the file up to it.
pub(super) fn hidden_in_line(before: &str, line: &str) -> String {
    let opens_a_secret = |quotes| {
        let last = before.rfind(quotes).filter(|_| before.matches(quotes).count() % 2 == 1);
        last.is_some_and(|at| before[..at].lines().next_back().and_then(value_start).is_some())
    };
    let lacks_its_value = |previous: &str| value_start(previous) == Some(previous.len());
    if ["\"\"\"", "'''"].into_iter().any(opens_a_secret)
        || before.trim_end().lines().next_back().is_some_and(lacks_its_value)
    {
        return "…".to_owned();
    }
    value_start(line).map_or_else(|| line.to_owned(), |at| format!("{}…", &line[..at]))
}

/// A message may quote a whole `--vdev` that was pasted as a value.
pub(super) fn hidden_in_message(message: &str) -> String {
    message
        .split_once("secret=")
        .map_or_else(|| message.to_owned(), |(before, _)| format!("{before}secret=…"))
}

fn value_start(line: &str) -> Option<usize> {
    let is_secret = |word: &str| {
        let is_like =
            |key| word.contains(key) || (word.len() < 16 && strsim::osa_distance(word, key) <= 1);
        !word.ends_with("_file")
            && (["secret", "password", "passphrase"].into_iter().any(is_like)
                || ["psk", "token"].contains(&word))
    };
    line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').find_map(|word| {
        let (before, rest) = line.split_at(word.as_ptr().addr() - line.as_ptr().addr());
        let rest = &rest[word.len()..];
        let is_key = before.trim().is_empty()
            || rest.trim_start_matches(['"', '\'', ' ', '\t']).starts_with(['=', ':']);
        (is_key && is_secret(&word.to_lowercase()))
            .then(|| line.len() - rest.trim_start_matches([' ', '\t', '=', ':']).len())
    })
}
