//! The keeper's ends of its task's streams. They outlast the daemon that brings their frames.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fairq_common::packet::Packet;
use fairq_common::streams::{Frame, GONE, Line, Lines, Open, Target};
use fairq_common::{Refusal, limits, text};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::{Door, Task, console, lock, ports};
use crate::clock::ms;

/// For a client that has fallen silent.
pub const PATIENCE: Duration = ms(120_000);
/// What a task sent just before its end still arrives.
const AFTER_THE_END: Duration = ms(5000);
/// The leader holds a job to its limit. This leaves room for the streams of clients that have died.
const MOST: usize = 2 * limits::STREAMS_OF_A_JOB;

/// The latest streams that have ended, each with what to say of it. An opening is repeated until its answer has
/// arrived, so one may come after the end. A connection made for that would wait for a client who has left.
#[derive(Clone, Default)]
struct Ended(Arc<Mutex<VecDeque<(String, Refusal)>>>);

pub async fn serve(door: Arc<Door>, mut daemons: mpsc::Receiver<UnixStream>) {
    let ((lines, mut outgoing), ended) = (Lines::new(), Ended::default());
    let mut next = daemons.recv().await;
    while let Some(daemon) = next {
        let (reader, mut writer) = daemon.into_split();
        let receive = async {
            let mut reader = BufReader::new(reader);
            while let Ok(Packet { id, body, .. }) = Packet::read(&mut reader).await {
                if let Some(frame) = Frame::read(body).ok().and_then(|frame| lines.deliver(&id, frame)) {
                    begin(&door, &lines, &ended, id, frame);
                }
            }
        };
        let send = async {
            while let Some((id, frame)) = outgoing.recv().await
                && writer.write_all(&Packet::new("", &id, frame).to_bytes()).await.is_ok()
            {}
        };
        let until_replaced = async {
            tokio::select! { () = receive => {}, () = send => {} }
            std::future::pending().await
        };
        next = tokio::select! { next = daemons.recv() => next, never = until_replaced => never };
    }
}

/// Takes a frame of a stream that it doesn't have.
fn begin(door: &Door, lines: &Lines, ended: &Ended, id: String, mut frame: Frame) {
    if let Some(refusal) = ended.find(&id).filter(|_| !frame.head.is_final()) {
        return lines.add(id).refuse(refusal);
    }
    let Some(Open { job, task: index, to, resumes: false }) = frame.head.open.take().map(|open| *open) else {
        if !frame.head.is_final() {
            lines.add(id).refuse(over());
        }
        return;
    };
    // The frame comes again, until the task is ready or the leader knows of its end.
    let is_ready = |task: &Arc<Task>| (task.grant.job, task.grant.task) == (job, index) && task.place.get().is_some();
    let Some(task) = door.task().filter(is_ready) else { return };
    let is_over = task.place.get().and_then(|place| place.console.as_ref()).is_some_and(|it| it.is_closed());
    if is_over && matches!(to, Target::Console(_)) {
        return;
    }
    let mut line = lines.add(id.clone());
    if lines.count() > MOST {
        return line.refuse(Refusal::new("busy", "the task has too many streams open"));
    }
    lines.deliver(&id, frame);
    let ended = ended.clone();
    tokio::spawn(async move {
        let cut = async {
            task.end().await;
            tokio::time::sleep(AFTER_THE_END).await;
            Err(Refusal::new(GONE, "the task has ended"))
        };
        let end = tokio::select! { end = carry(&task, to, &mut line) => end, end = cut => end };
        // A client that was given up for its silence may never have had an answer, and may then still open the stream.
        if !end.as_ref().is_err_and(|refusal| refusal.code == GONE) {
            ended.add(id, end.clone().err().unwrap_or_else(over));
        }
        end.unwrap_or_else(|refusal| line.refuse(refusal));
    });
}

fn over() -> Refusal {
    Refusal::new(GONE, "the stream is over")
}

async fn carry(task: &Arc<Task>, to: Target, line: &mut Line) -> Result<(), Refusal> {
    let Some(place) = task.place.get() else { return Ok(()) };
    match to {
        Target::Port(port) => ports::forward(task, place, &port, line).await,
        Target::Console(greeting) if greeting.rejoins.is_some_and(|attempt| attempt != task.attempt) => {
            Err(Refusal::new(GONE, "that attempt has ended"))
        }
        Target::Console(greeting) => console::attach(place, greeting, line).await,
    }
}

impl Ended {
    fn add(&self, id: String, refusal: Refusal) {
        let mut latest = lock(&self.0);
        latest.truncate(MOST);
        // The error may be the client's own, and as large as a frame.
        latest.push_front((id, Refusal::new(&text::excerpt(&refusal.code), text::shorten(&refusal.message, 1024))));
    }

    fn find(&self, id: &str) -> Option<Refusal> {
        lock(&self.0).iter().find(|(own, _)| own == id).map(|(_, refusal)| refusal.clone())
    }
}
