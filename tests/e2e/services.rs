//! The private servers, and the faults that other tests inflict through them.

use fairq_common::amqp::short;
use lapin::ExchangeKind;

use crate::harness::*;

#[test]
fn killed_servers_come_back_at_the_same_address_with_their_data() {
    let cluster = Cluster::private();
    redis::cmd("SET").arg("kept").arg("yes").exec(&mut cluster.redis()).unwrap();
    declare_exchange(&cluster);

    // RabbitMQ 3.10 can answer a declaration before it is on disk.
    cluster.broker().rabbitmqctl(&["eval", "catch mnesia:sync_log()."]);
    cluster.redis_server().restart();
    cluster.broker().restart();

    assert_eq!(redis::cmd("GET").arg("kept").query::<String>(&mut cluster.redis()).unwrap(), "yes");
    assert!(cluster.broker().rabbitmqctl(&["list_exchanges"]).contains(&cluster.namespace));
}

#[test]
fn redis_wants_its_password() {
    let cluster = Cluster::new();
    let stranger = redis::Client::open(("127.0.0.1", cluster.redis_server().port())).unwrap();
    let error = stranger.get_connection().and_then(|mut link| redis::cmd("DBSIZE").exec(&mut link)).unwrap_err();
    assert!(error.to_string().contains("NOAUTH"), "{error}");
}

#[test]
fn redis_syncs_every_write_and_listens_on_loopback_only() {
    let mut redis = Cluster::new().redis();
    for (name, value) in [("appendonly", "yes"), ("appendfsync", "always"), ("bind", "127.0.0.1")] {
        let setting: Vec<String> = redis::cmd("CONFIG").arg("GET").arg(name).query(&mut redis).unwrap();
        assert_eq!(setting, [name, value]);
    }
}

#[test]
fn a_proxy_cuts_and_heals_links() {
    let cluster = Cluster::new();
    let proxy = cluster.redis_server().proxy();
    let connect = || redis::Client::open(proxy.url()).unwrap().get_connection();
    let mut link = connect().unwrap();
    redis::cmd("PING").exec(&mut link).unwrap();

    proxy.refuse();
    assert!(redis::cmd("PING").exec(&mut link).is_err());
    assert!(connect().is_err());

    proxy.heal();
    redis::cmd("PING").exec(&mut connect().unwrap()).unwrap();
}

#[test]
fn a_binary_correlation_id_can_be_published() {
    let cluster = Cluster::new();
    declare_exchange(&cluster);
    let mut inbox = cluster.listen(&cluster.namespace, &["submit"]);
    let headers = vec![(b"caf\xE9".to_vec(), b"x".to_vec())];
    let odd = RawProperties { correlation_id: Some(vec![0xFF, 0]), headers, ..Default::default() };

    cluster.publish_raw("submit", "[1]", &odd);
    cluster.publish("submit", "[2]");

    assert_eq!([inbox.receive(), inbox.receive()], [json!([1]), json!([2])]);
}

#[test]
fn dropping_a_cluster_ends_processes_that_left_their_session() {
    let cluster = Cluster::new();
    let stray = cluster.program("sh").args(["-c", "setsid env -i sleep 1000 & echo $!"]).run().success();
    let stray: u32 = stray.trim().parse().unwrap();
    assert!(is_alive(stray));
    drop(cluster);
    assert!(!is_alive(stray));
}

fn declare_exchange(cluster: &Cluster) {
    let link = cluster.link();
    let durable = lapin::options::ExchangeDeclareOptions { durable: true, ..Default::default() };
    let name = short(&cluster.namespace);
    block_on(link.channel.exchange_declare(name, ExchangeKind::Direct, durable, Default::default())).unwrap();
}
