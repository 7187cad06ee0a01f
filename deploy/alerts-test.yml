# promtool test rules deploy/alerts-test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy cluster with a standby raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="fairq",instance="a"}', values: 1x90 }
      - { series: 'fairq_leader{job="fairq",instance="a"}', values: 1x90 }
      - { series: 'fairq_leader{job="fairq",instance="b"}', values: 0x90 }
      - { series: fairq_terms_total, values: 1x90 }
      - { series: fairq_lost_workers_total, values: 3x90 }
      - { series: 'fairq_commit_seconds_bucket{le="0.1"}', values: 0+100x90 }
      - { series: 'fairq_commit_seconds_bucket{le="+Inf"}', values: 0+100x90 }
      - { series: 'fairq_jobs{state="pending"}', values: 5x90 }
      - { series: 'fairq_jobs{state="running"}', values: 8x90 }
      - { series: fairq_gpus_withdrawn, values: 0x90 }
      - { series: fairq_gpus_booked, values: 8x90 }
      - { series: fairq_gpus_used, values: 6x90 }
      - { series: fairq_rejected_messages_total, values: 0+1x90 }
      - { series: fairq_redis_used_bytes, values: 70x90 }
      - { series: fairq_redis_max_bytes, values: 100x90 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 80m, exp_samples: [] }

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - { series: 'up{job="fairq",instance="a"}', values: 0x90 }
      - { series: 'fairq_leader{job="fairq",instance="b"}', values: 0x90 }
      - { series: fairq_terms_total, values: 0+1x90 }
      - { series: fairq_lost_workers_total, values: 0x70 1x20 }
      - { series: 'fairq_commit_seconds_bucket{le="0.25"}', values: 0+90x90 }
      - { series: 'fairq_commit_seconds_bucket{le="1.0"}', values: 0+100x90 }
      - { series: 'fairq_commit_seconds_bucket{le="+Inf"}', values: 0+100x90 }
      - { series: 'fairq_jobs{state="pending"}', values: 5x90 }
      - { series: 'fairq_jobs{state="running"}', values: 0x90 }
      - { series: fairq_gpus_withdrawn, values: 1x90 }
      - { series: fairq_gpus_booked, values: 8x90 }
      - { series: fairq_gpus_used, values: 0.5x90 }
      - { series: fairq_rejected_messages_total, values: 0+20x90 }
      - { series: 'fairq_redis_used_bytes{instance="b"}', values: 92x90 }
      - { series: 'fairq_redis_max_bytes{instance="b"}', values: 100x90 }
      - { series: 'fairq_redis_used_bytes{instance="c"}', values: 5x90 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - { labels: '{alertname="FairqNoLeader"}', value: 1 }
          - { labels: '{alertname="FairqSchedulerDown"}', value: 1 }
          - { labels: '{alertname="FairqLeaderFlapping"}', value: 1 }
          - { labels: '{alertname="FairqWorkersLost"}', value: 1 }
          - { labels: '{alertname="FairqSlowCommits"}', value: 1 }
          - { labels: '{alertname="FairqRedisFillingUp"}', value: 1 }
          - { labels: '{alertname="FairqRedisNearlyFull"}', value: 1 }
          - { labels: '{alertname="FairqRedisUnbounded"}', value: 1 }
          - { labels: '{alertname="FairqJobsWaitWhileNothingRuns"}', value: 1 }
          - { labels: '{alertname="FairqCardsWithdrawn"}', value: 1 }
          - { labels: '{alertname="FairqCardsHeldIdle"}', value: 1 }
          - { labels: '{alertname="FairqSubmissionsRefused"}', value: 1 }
