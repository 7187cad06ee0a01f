//! A lost connection, a takeover and a restart of the worker's daemon or the broker end nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;
use crate::store::noise;

#[test]
fn a_shell_and_a_connection_go_on_through_every_outage() {
    let cluster = Cluster::private();
    let schedulers = [(); 2].map(|()| cluster.scheduler().start());
    let (worker, proxy) = (cluster.worker("w1").start(), cluster.broker().proxy());
    let (_forward, address) = forward(&cluster, super::ports::serving(&cluster), "web");
    let mut connection = TcpStream::connect(address).unwrap();
    connection.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut screen = Screen::open(&cluster, &format!("FAIRQ_AMQP={} exec fairq shell", proxy.url()));
    screen.press("n=0; echo up-$n\r").expect("up-0");
    let outages: [&dyn Fn(); 5] =
        [&|| proxy.cut(), &|| schedulers[0].restart(), &|| worker.restart(), &|| worker.signal(Signal::HUP), &|| {
            cluster.broker().kill();
            cluster.broker().restart();
        }];
    for (number, outage) in (1..).zip(outages) {
        let (bytes, mut back) = (noise(number, 600_000), vec![0; 600_000]);
        connection.write_all(&bytes[..300_000]).unwrap();
        screen.press("n=$((n");
        outage();
        connection.write_all(&bytes[300_000..]).unwrap();
        screen.press("+1)); echo up-$n.\r").expect(&format!("up-{number}."));
        connection.read_exact(&mut back).unwrap();
        assert!(back == bytes, "outage {number}");
    }
    assert_eq!(screen.press("exit $n\r").finish(), 5);
    assert_eq!(crate::scheduling::events(&cluster, "stream.opened").len(), 2);
}
