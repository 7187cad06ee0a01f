//! A real terminal, at which a test types.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::harness::*;

pub struct Screen {
    keyboard: File,
    own_end: OwnedFd,
    shown: Arc<Mutex<Vec<u8>>>,
    /// How much has been expected so far.
    seen: usize,
    child: Child,
}

impl Screen {
    /// Runs a line for bash in a terminal of 100 by 30, in which `fairq` is this cluster's.
    pub fn open(cluster: &Cluster, line: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = openpt(flags).unwrap();
        unlockpt(&keyboard).unwrap();
        let own_end = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        tcsetwinsize(&keyboard, Winsize { ws_col: 100, ws_row: 30, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let (mut command, end) = (cluster.command("setsid"), || own_end.try_clone().unwrap());
        command.args(["--ctty", "bash", "-c", line]).env("TERM", "xterm").env("PATH", super::path_with_fairq(cluster));
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let (keyboard, shown) = (File::from(keyboard), Arc::<Mutex<Vec<u8>>>::default());
        let (mut output, own) = (keyboard.try_clone().unwrap(), shown.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                own.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { keyboard, own_end, shown, seen: 0, child }
    }

    /// It waits until keys go to a task.
    #[track_caller]
    pub fn press(&mut self, keys: &str) -> &mut Self {
        eventually("the terminal is raw", || (self.is_usual(), self.text()), |(is_usual, _)| !is_usual);
        self.press_here(keys)
    }

    pub fn press_here(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for text after all that was expected before.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        let rest = eventually(
            &format!("the screen has {text:?}"),
            || self.text().split_off(self.seen),
            |rest| rest.contains(text),
        );
        self.seen += rest.find(text).unwrap() + text.len();
        self
    }

    pub fn text(&self) -> String {
        self.shown.lock().unwrap().iter().map(|byte| if byte.is_ascii() { *byte as char } else { '?' }).collect()
    }

    pub fn resize(&mut self, ws_col: u16, ws_row: u16) -> &mut Self {
        tcsetwinsize(&self.keyboard, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        self
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the exit code, and checks that the terminal is as it was.
    #[track_caller]
    pub fn finish(&mut self) -> i32 {
        let (status, text) =
            eventually("it exits", || (self.child.try_wait().unwrap(), self.text()), |it| it.0.is_some());
        assert!(self.is_usual(), "the terminal was left raw");
        status.unwrap().code().unwrap_or_else(|| panic!("{status:?}: {text}"))
    }

    fn is_usual(&self) -> bool {
        tcgetattr(&self.own_end).unwrap().local_modes.contains(LocalModes::ECHO | LocalModes::ICANON)
    }
}
