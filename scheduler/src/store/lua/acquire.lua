-- Takes the lease, if it is free, the caller's own, or unchanged since the caller found it stale.
--
-- The lease has no expiry. Its holder counts a beat up, and a standby that has watched one beat for
-- a whole lease on its own monotonic clock takes over. So no wall clock can cut or stretch it.
--
-- ARGV: the caller's name, the beat that it found stale or '', and the newest format that it reads.
-- Outcomes: leading with the epoch and the time in ms, held with the beat and the holder, or
-- newer_format with the stored format. A repeated call takes a further epoch.
-- A new leader raises the stored format to its own, so that no older scheduler leads after it.

local name, stale, format = ARGV[1], ARGV[2], tonumber(ARGV[3])

local stored_format = tonumber(redis.call('HGET', key('store'), 'format')) or format
if stored_format > format then
  return { 'newer_format', tostring(stored_format), '' }
end

local lease = redis.call('HMGET', key('leader'), 'holder', 'epoch', 'beat')
local holder, beat = lease[1], tostring(lease[2]) .. '.' .. tostring(lease[3])
if holder and holder ~= name and beat ~= stale then
  return { 'held', beat, holder }
end

-- Workers remember epochs, so these must grow even if Redis has lost its latest writes.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local epoch = string.format('%d', math.max((tonumber(lease[2]) or 0) + 1, now))
redis.call('HSET', key('leader'), 'holder', name, 'epoch', epoch, 'beat', 0)
redis.call('HSET', key('store'), 'format', format)
return { 'leading', epoch, string.format('%d', now) }
