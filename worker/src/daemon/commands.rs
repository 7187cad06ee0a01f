//! Prepares the command of a `--function` for `sh -c`.

use std::env;
use std::path::Path;

pub fn prepare(line: &str) -> String {
    prepare_in(line, &env::current_dir().unwrap_or_default())
}

/// A function runs in its job's directory, but whoever writes `python embed.py` means the file
/// beside them. So the plain words that name a file in `folder` become absolute.
fn prepare_in(line: &str, folder: &Path) -> String {
    let is_plain = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "_-./".contains(c));
    let mut is_simple = true;
    let words: Vec<String> = line
        .split(' ')
        .map(|word| {
            // After the first piece of shell syntax, a word could be anything.
            is_simple &= is_plain(&word.replace('=', ""));
            let path = folder.join(word);
            let is_local_file = !word.starts_with('/') && word.contains(['.', '/']) && path.is_file();
            match path.to_str() {
                Some(path) if is_simple && is_local_file => format!("'{}'", path.replace('\'', r"'\''")),
                _ => word.into(),
            }
        })
        .collect();
    // Without a shell in between, the reported pid and exit status are the function's own.
    let starts_a_program = line.split_whitespace().next().is_some_and(|word| is_plain(word) && !is_builtin(word));
    format!("{}{}", if is_simple && starts_a_program { "exec " } else { "" }, words.join(" "))
}

fn is_builtin(word: &str) -> bool {
    ["exec", "exit", ".", "eval", "command", "read"].contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_beside_the_worker_are_found_from_any_directory() {
        let dir = tempfile::Builder::new().prefix("it's ").tempdir().unwrap();
        std::fs::write(dir.path().join("f.sh"), "echo ran $1").unwrap();
        let output = |line| {
            let ran = std::process::Command::new("sh").args(["-c", &prepare_in(line, dir.path())]).output().unwrap();
            String::from_utf8(ran.stdout).unwrap()
        };
        assert_eq!(output("sh f.sh other.txt"), "ran other.txt\n");
        assert_eq!(output("A=1 sh ./f.sh"), "ran\n");
        assert_eq!(output("echo 'see f.sh there'; echo again"), "see f.sh there\nagain\n");
    }
}
