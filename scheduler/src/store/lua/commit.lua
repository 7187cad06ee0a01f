-- One turn of the scheduler: its bookings and releases, its records and its events, all or nothing.
--
-- Precondition: the caller holds the lease, and this commit follows the last one.
-- KEYS[1]: the namespace's prefix. ARGV[1]: the commit, as JSON. ARGV[2]: its events, compressed.
-- The rest of ARGV: the arguments of the commit's commands.
-- Outcomes: ok, repeat, fenced, gap, or the ledger's overbooked, double_booking and stale_token.
-- A repeated call changes nothing and answers repeat. A commit without a number only checks the lease.

local commit = cjson.decode(ARGV[1])

if not holds_lease(commit.epoch) then
  return { 'fenced' }
end

if commit.number then
  local last = tonumber(redis.call('HGET', key('store'), 'commit')) or 0
  if commit.number == last then
    -- A write, so that a WAIT on this connection covers the commit.
    redis.call('HSET', key('store'), 'commit', whole(commit.number))
    return { 'repeat' }
  elseif commit.number ~= last + 1 then
    return { 'gap', 'the last commit was ' .. whole(last) }
  end

  -- Redis does not roll back, so the ledger is worked out in full before anything is written.
  local ledger = open_ledger(open_accounts(commit.now, commit.half_life_ms))
  for _, entry in ipairs(commit.ledger) do
    local refusal = ledger[entry.op](entry)
    if refusal then
      return refusal
    end
  end

  ledger.write()
  write_records(commit.commands, 3)
  append_events(commit.seq, ARGV[2], commit.event_log_bytes)
  queue_sweeps(commit.sweeps)
  note_changes(commit.changes)
  redis.call('HSET', key('store'), 'commit', whole(commit.number))
end

sweep()
return { 'ok' }
