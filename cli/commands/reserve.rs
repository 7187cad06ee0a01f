//! `reserve`.

use anyhow::Result;
use fairq_common::api::{answer, op};
use fairq_common::time::When;
use fairq_common::view::Reservation;
use fairq_common::{text, units};

use crate::output::{escape, local_time, note, print_line};
use crate::paging::show_list;
use crate::session::Session;
use crate::table::{Table, brief};
use crate::when;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Keep cards or hosts for someone, or change the reservation of that name
    #[command(after_help = format!(
        "{} Jobs use it with --reservation NAME.\n\nExamples:\n  \
        fairq reserve add deadline --gpus 2 --from 18:00 --for 12h --user ana\n  \
        fairq reserve add course --hosts 'gpu-*' --from '2027-01-07 09:00' --for 3h --user students",
        when::HELP
    ))]
    Add(Add),
    /// List reservations, with what they keep
    #[command(after_help = "Example: fairq reserve list")]
    List,
    /// Remove a reservation; its jobs go on like any others
    #[command(after_help = "Example: fairq reserve remove deadline")]
    Remove { name: String },
}

#[derive(Clone, clap::Args)]
pub struct Add {
    name: String,
    /// The users or user groups whose jobs may name it
    #[arg(long, visible_alias = "users", value_name = "NAME", required = true, value_delimiter = ',')]
    user: Vec<String>,
    /// How many cards to keep; without it, the whole --hosts are kept
    #[arg(long, value_name = "N", required_unless_present = "hosts")]
    gpus: Option<u32>,
    /// The kind of card, such as A100
    #[arg(long, value_name = "MODEL", requires = "gpus")]
    gpu_model: Option<String>,
    /// Workers, patterns or host groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    hosts: Vec<String>,
    /// When it begins [default: now]
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    from: Option<When>,
    /// How long it lasts
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_positive_duration, required_unless_present = "until")]
    duration: Option<u64>,
    /// When it ends; a time of day is the first such after its start
    #[arg(long, value_name = "TIME", value_parser = when::parse_end, conflicts_with = "duration")]
    until: Option<when::End>,
}

impl Add {
    pub fn request(self) -> op::AddReservation {
        let Self { name, user: users, gpus, gpu_model, hosts, from, duration, until } = self;
        let hosts = Some(hosts).filter(|hosts| !hosts.is_empty());
        let until = until.and_then(|end| end.after(from));
        op::AddReservation { name, users, from, duration, until, gpus, gpu_model, hosts }
    }
}

pub async fn run(action: Action, session: &Session<'_>) -> Result<()> {
    match action {
        Action::Add(add) => session.call_and_show(&add.request(), print_one).await,
        Action::List => show_list(session, op::Reservations::default(), None, print).await,
        Action::Remove { name } => {
            let said = format!("removed reservation {}", escape(&name));
            session.call_and_show(&op::RemoveReservation { name }, |_| print_line(said)).await
        }
    }
}

fn print_one(answer::OneReservation { reservation }: answer::OneReservation) -> Result<()> {
    reservation.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let Reservation { name, users, from, until, .. } = &reservation;
    let (users, from, until) = (users.join(", "), local_time(*from), local_time(*until));
    print_line(escape(&format!(
        "reservation {name} keeps {} for {users} from {from} until {until}",
        contents(&reservation)
    )))
}

fn print(mut reservations: Vec<Reservation>) -> Result<()> {
    if reservations.is_empty() {
        note("there is no reservation; `fairq reserve add` makes one");
        return Ok(());
    }
    reservations.sort_by_key(|reservation| reservation.from);
    let mut table = Table::new(&["RESERVATION", "FOR", "STATE", "FROM", "UNTIL", "KEEPS", "WARNINGS"]);
    for it in reservations {
        let (state, keeps) = (if it.is_active { "active" } else { "pending" }.into(), brief(Some(contents(&it))));
        table.row([
            it.name,
            it.users.join(", "),
            state,
            local_time(it.from),
            local_time(it.until),
            keeps,
            it.warnings.join("; "),
        ]);
    }
    table.print()
}

/// `2 GPUs of gpu-1, all of gpu-2`.
fn contents(reservation: &Reservation) -> String {
    let parts = reservation.workers.iter().map(|worker| match worker.is_whole {
        true => format!("all of {}", worker.name),
        false => format!("{} of {}", text::count(worker.gpus.len() as u64, "GPU"), worker.name),
    });
    Vec::from_iter(parts).join(", ")
}
