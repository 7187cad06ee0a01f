//! Whether each broker takes this account, and what the account may do there.

use std::time::Duration;

use fairq_common::amqp::{Exposure, Link, Names, short, timed};
use fairq_common::text::shell_word;
use fairq_common::{Endpoint, Error};
use futures_util::future::join_all;
use lapin::Confirmation;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};

use super::{Check, Topic};
use crate::commands::permissions::Role;

const BROKER: Topic = Topic("broker");
const PERMISSIONS: Topic = Topic("permissions");
/// Nothing is bound with this key, and no queue has this name.
const NOWHERE: &str = "fairq-doctor";
const ALARM_WAIT: Duration = Duration::from_secs(3);

/// Checks each broker, and gives one that works.
pub async fn reach(endpoint: &Endpoint, checks: &mut Vec<Check>) -> Option<Endpoint> {
    let try_one = async |broker: Endpoint| (open(&broker).await.map(drop), broker);
    let tried = join_all(endpoint.each_broker().map(try_one)).await;
    let working = tried.iter().find(|(opened, _)| opened.is_ok()).map(|(_, broker)| broker.clone());
    for (opened, broker) in tried {
        let is_remote = || broker.local_address().is_some_and(|ip| !ip.is_loopback());
        checks.push(match opened {
            Err(error) if working.is_some() => BROKER.warning(&error, remedy(&error.to_string())),
            Err(error) => BROKER.failed(&error, remedy(&error.to_string())),
            Ok(()) if broker.is_encrypted() => BROKER.ok(format!("{broker}, with TLS")),
            Ok(()) if is_remote() => BROKER.warning(
                format!("{broker} is reached without TLS, so passwords and jobs cross the network in the clear"),
                "use its amqps:// port",
            ),
            Ok(()) => BROKER.ok(broker),
        });
    }
    working
}

fn remedy(cause: &str) -> &'static str {
    let remedies = [
        (
            "is down",
            "the virtual host has crashed, as on a full disk; on the broker's host, make room and run \
             `rabbitmqctl restart_vhost`, with --vhost if the URL names one",
        ),
        // RabbitMQ 4.2 loses its accounts when its disk is full, until it is restarted.
        (
            "ACCESS_REFUSED",
            "check the login and password; an admin can remove the account and add it again. If the broker \
             refuses every account, its disk may have been full: make room, and restart it",
        ),
        ("alarm", "free memory or disk on the broker's host; `rabbitmq-diagnostics alarms` says which"),
        ("NOT_ALLOWED", "check the URL's virtual host, and give the account a role there with `fairq permissions`"),
        ("not valid for name", "use a name that the certificate has, or set FAIRQ_ADDRESS or --listen to this one"),
        ("expired", "check this host's clock, or renew the broker's certificate"),
        ("not valid yet", "check this host's clock"),
        ("certificate", "name the broker's authority with ?cacertfile=PATH, or get new settings from an admin"),
        ("cacert", "copy the whole URL again"),
        ("lookup", "check the host's name in the URL"),
    ];
    remedies.iter().find(|(sign, _)| cause.contains(sign)).map_or(
        "check that RabbitMQ runs, that its port is open to this host (FAIRQ_LISTEN, for compose), \
         and that the URL has amqps:// for a TLS port and amqp:// for a plain one",
        |(_, remedy)| remedy,
    )
}

/// Finds out by trying, with messages that reach no queue. Gives nothing if the account is of no use.
pub async fn find_role(endpoint: &Endpoint, checks: &mut Vec<Check>) -> Option<Role> {
    let (login, names) = (endpoint.login(), Names::new(endpoint.namespace()));
    let grant = |role: &str| format!("on the broker's host: fairq permissions {role} {} | sh", shell_word(login));
    let may_write = async |exchange: &str| match publish(endpoint, exchange, NOWHERE).await {
        Err(Error::Settings(_)) => Ok(false),
        // The broker looks for the exchange only once the account may write to it.
        Ok(_) | Err(Error::NoScheduler(_)) => Ok(true),
        Err(error) => Err(error),
    };
    let tried =
        tokio::try_join!(may_write(&names.intake), may_write(&names.reports), may_write(&names.orders), may_write(""));
    let role = match tried {
        Ok((true, false, false, false)) => Role::Client,
        Ok((false, true, false, false)) => Role::Worker,
        Ok((true, true, true, true)) => Role::Scheduler,
        Ok((intake, reports, ..)) => {
            let message = format!("{login} has none of the roles in namespace {:?}", endpoint.namespace());
            let fix = format!("check the namespace; else, {}", grant("ROLE"));
            checks.push(if intake || reports {
                PERMISSIONS.warning(message, fix)
            } else {
                PERMISSIONS.failed(message, fix)
            });
            return intake.then_some(Role::Client).or(reports.then_some(Role::Worker));
        }
        Err(error) => {
            checks.push(BROKER.failed(&error, remedy(&error.to_string())));
            return None;
        }
    };
    let listened = match role {
        Role::Worker => listen(endpoint, &names.worker_queues, &names.orders).await,
        Role::Scheduler => listen(endpoint, &names.leader_queues, &names.reports).await,
        Role::Client | Role::Observer => Ok(()),
    };
    checks.push(match listened {
        Err(error @ Error::Settings(_)) => PERMISSIONS.failed(error, grant(&role.to_string())),
        _ if login == "guest" => {
            PERMISSIONS.warning("everyone knows the account guest", "make another, and: rabbitmqctl delete_user guest")
        }
        _ if role == Role::Scheduler => PERMISSIONS.ok(format!("{login} may act as a scheduler, so don't share it")),
        _ => PERMISSIONS.ok(format!("{login} is a {role}")),
    });
    Some(role)
}

/// Whether a queue took the message.
pub async fn publish(endpoint: &Endpoint, exchange: &str, key: &str) -> Result<bool, Error> {
    // A refusal closes the channel, so each try has its own.
    let link = open(endpoint).await?;
    timed(link.channel.confirm_select(ConfirmSelectOptions::default())).await?;
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let sent = link.channel.basic_publish(short(exchange), short(key), mandatory, b"{}", link.properties());
    let mut confirmed = std::pin::pin!(async { timed(timed(sent).await?).await });
    let confirmation = match tokio::time::timeout(ALARM_WAIT, &mut confirmed).await {
        Ok(confirmation) => confirmation,
        Err(_) if link.is_blocked() => Err(Error::Broker(format!("{endpoint} has raised a memory or disk alarm"))),
        Err(_) => confirmed.await,
    };
    link.close().await;
    Ok(matches!(confirmation?, Confirmation::Ack(None)))
}

async fn listen(endpoint: &Endpoint, prefix: &str, exchange: &str) -> Result<(), Error> {
    let link = open(endpoint).await?;
    let listened = link.listen(prefix, exchange, &["fairq-doctor-listens"]).await.map(drop);
    link.close().await;
    listened
}

async fn open(endpoint: &Endpoint) -> Result<Link, Error> {
    Link::open(endpoint, "doctor", Exposure::Internal).await
}
