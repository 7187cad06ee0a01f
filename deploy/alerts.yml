# Example alerts for Prometheus. They expect every scheduler of one cluster under the job `fairq`.
groups:
  - name: fairq
    rules:
      - alert: FairqNoLeader
        expr: absent(fairq_leader{job="fairq"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No scheduler leads, so no task starts. Check the schedulers, RabbitMQ and Redis.

      - alert: FairqSchedulerDown
        expr: up{job="fairq"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The scheduler at {{ $labels.instance }} can't be scraped.

      - alert: FairqLeaderFlapping
        expr: sum(increase(fairq_terms_total[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: The lead keeps being lost. The schedulers' logs say why.

      - alert: FairqWorkersLost
        expr: sum(increase(fairq_lost_workers_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Workers were lost lately. `fairq workers` names them.

      - alert: FairqSlowCommits
        expr: histogram_quantile(0.99, sum by (le) (rate(fairq_commit_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Redis is slow to store changes. Check its disk and its replicas.

      - alert: FairqRedisFillingUp
        expr: max(fairq_redis_used_bytes / fairq_redis_max_bytes) > 0.75
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Redis is filling up, though old history is being deleted. Raise its maxmemory.

      - alert: FairqRedisNearlyFull
        expr: max(fairq_redis_used_bytes / fairq_redis_max_bytes) >= 0.9
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Redis is nearly full, so new jobs are refused. Raise its maxmemory, or cancel waiting jobs.

      - alert: FairqRedisUnbounded
        expr: count(fairq_redis_used_bytes unless fairq_redis_max_bytes) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Redis has no maxmemory, so it can grow until its host runs out of memory.

      - alert: FairqJobsWaitWhileNothingRuns
        expr: sum(fairq_jobs{state="pending"}) > 0 and sum(fairq_jobs{state="running"}) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Jobs wait on an idle cluster. `fairq why JOB` gives the reason.

      - alert: FairqCardsWithdrawn
        expr: max(fairq_gpus_withdrawn) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Cards are out of service after a fault. `fairq workers --gpus` names them.

      - alert: FairqCardsHeldIdle
        expr: max(fairq_gpus_used) < 0.1 * max(fairq_gpus_booked) and sum(fairq_jobs{state="pending"}) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: Jobs wait while the booked cards hardly compute.

      - alert: FairqSubmissionsRefused
        expr: sum(increase(fairq_rejected_messages_total[15m])) > 100
        labels: { severity: info }
        annotations:
          summary: Many submissions are refused. `fairq jobs --rejected` shows them.
