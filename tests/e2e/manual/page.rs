//! Follows a page of the manual as its reader would, from top to bottom.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::{env, fs, thread};

use crate::harness::*;

pub struct Page<'a> {
    cluster: &'a Cluster,
    /// The blocks that are still to come.
    blocks: VecDeque<Block>,
    /// What the reader's shell has, beside a cluster's bare environment.
    pub variables: Vec<(&'static str, OsString)>,
}

struct Block {
    language: String,
    text: String,
    /// The text before it ends with "as `NAME`:".
    file: Option<String>,
}

impl<'a> Page<'a> {
    /// `own` are the values that the page asks its reader to put in, each after its example.
    pub fn open(cluster: &'a Cluster, name: &str, own: &[(&str, &str)]) -> Self {
        let page = fs::read_to_string(source("docs").join(name)).unwrap();
        let page = own.iter().fold(page, |page, (example, value)| page.replace(example, value));
        let parts = Vec::from_iter(page.split("```"));
        let block = |pair: &[&str]| {
            let (language, text) = pair[1].split_once('\n').unwrap();
            let file = pair[0].trim_end().strip_suffix("`:").and_then(|before| before.rsplit_once("as `"));
            Block { language: language.into(), text: text.into(), file: file.map(|(_, name)| name.into()) }
        };
        let path = format!("{}:{}", cluster.fairq().parent().unwrap().display(), env::var("PATH").unwrap());
        Self { cluster, blocks: parts.chunks_exact(2).map(block).collect(), variables: vec![("PATH", path.into())] }
    }

    /// Gives the next block of a language, once the files before it are saved.
    #[track_caller]
    pub fn next(&mut self, language: &str) -> String {
        loop {
            let block = self.blocks.pop_front().expect("the page goes on");
            let Some(file) = block.file else {
                assert_eq!(block.language, language, "{}", block.text);
                return block.text;
            };
            self.cluster.write(file, block.text);
        }
    }

    /// Starts some lines in the reader's shell, which remembers `job` and `PATH`.
    pub fn start(&self, lines: &str) -> Daemon {
        let lines =
            format!("[ ! -e ~/shell ] || . ~/shell\n{lines}\ndeclare -p job PATH > ~/shell 2> /dev/null || true");
        let shell = self.cluster.program("bash").args(["-e", "-c", &lines]);
        self.variables.iter().fold(shell, |shell, (name, value)| shell.env(name, value)).spawn()
    }

    /// Runs the next commands, and gives their output. That must end as the page shows it, if it does.
    #[track_caller]
    pub fn run(&mut self) -> String {
        let lines = self.next("sh");
        let shell = self.start(&lines);
        eventually_within(10 * DEADLINE, &lines, || shell.is_running(), |runs| !runs);
        let output = shell.finish().success();
        if let Some(shown) = self.blocks.pop_front_if(|block| block.language == "text") {
            let [output, shown] = [&output, &shown.text].map(|text| Vec::from_iter(text.split_whitespace()));
            assert!(output.ends_with(&shown), "{lines}{output:?}");
        }
        output
    }
}

impl Drop for Page<'_> {
    fn drop(&mut self) {
        assert!(thread::panicking() || self.blocks.is_empty(), "not followed: {}", self.blocks[0].text);
    }
}
