#!/bin/sh
# Starts Redis as `primary`, `replica` or `sentinel`. That is only how it begins: each failover is
# written to the file in /data, from which it starts ever after.
set -eu
umask 077

first_config() {
    if [ "$1" = sentinel ]; then
        password=$(sed -n 's/^requirepass //p' /etc/redis/fairq/password.conf)
        echo "requirepass $password"
        echo "sentinel monitor fairq $FIRST_PRIMARY 6379 2"
        echo "sentinel auth-pass fairq $password"
        echo "sentinel down-after-milliseconds fairq 5000"
        echo "sentinel failover-timeout fairq 10000"
    else
        echo "include /etc/redis/fairq.conf"
        [ "$1" = primary ] || echo "replicaof $FIRST_PRIMARY 6379"
    fi
}

if [ ! -e /data/node.conf ]; then
    first_config "$1" >/data/node.new
    mv /data/node.new /data/node.conf
fi
[ "$1" != sentinel ] || exec redis-server /data/node.conf --sentinel
exec redis-server /data/node.conf
