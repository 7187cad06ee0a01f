-- The scheduler's own records, which are opaque here.

-- Bounds what one call deletes, so that expiring a million tasks blocks nobody.
local SWEPT_AT_MOST = 5000
local SWEEPS_AT_MOST = 2000

-- Each command is its name, its key's name and the number of its arguments, which follow one
-- another in ARGV from `at`.
local function write_records(commands, at)
  for _, command in ipairs(commands) do
    local count = command[3]
    redis.call(command[1], key(command[2]), unpack(ARGV, at, at + count - 1))
    at = at + count
  end
end

-- A standby looks ten times a second, and must find each commit since its last look.
local CHANGES_KEPT = 4096

-- The note says which jobs the commit writes.
local function note_changes(note)
  if redis.call('RPUSH', key('changes'), note) > CHANGES_KEPT + 64 then
    redis.call('LTRIM', key('changes'), -CHANGES_KEPT, -1)
  end
end

-- Each sweep is the first key of a range of task records, a space, and the key after the range.
local function queue_sweeps(sweeps)
  for first = 1, #sweeps, 1000 do
    redis.call('RPUSH', key('sweeps'), unpack(sweeps, first, math.min(#sweeps, first + 999)))
  end
end

local function sweep()
  local budget, finished = SWEPT_AT_MOST, 0
  for _, range in ipairs(redis.call('LRANGE', key('sweeps'), 0, SWEEPS_AT_MOST - 1)) do
    local from, to = string.match(range, '(.*) (.*)')
    local count = redis.call('ZLEXCOUNT', key('tasks'), '[' .. from, '(' .. to)
    if count > budget then
      local rank = redis.call('ZLEXCOUNT', key('tasks'), '-', '(' .. from)
      redis.call('ZREMRANGEBYRANK', key('tasks'), whole(rank), whole(rank + budget))
      break
    end
    redis.call('ZREMRANGEBYLEX', key('tasks'), '[' .. from, '(' .. to)
    budget, finished = budget - count, finished + 1
  end
  if finished > 0 then
    redis.call('LTRIM', key('sweeps'), finished, -1)
  end
end
