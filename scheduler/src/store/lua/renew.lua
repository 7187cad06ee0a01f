-- Shows that the leader is alive, or with `resign` frees the lease for a standby.
--
-- ARGV: the caller's epoch, and renew or resign. Outcomes: ok, or fenced.

local epoch, action = ARGV[1], ARGV[2]

if not holds_lease(epoch) then
  return 'fenced'
end
if action == 'resign' then
  redis.call('HDEL', key('leader'), 'holder')
else
  redis.call('HINCRBY', key('leader'), 'beat', 1)
end
return 'ok'
