-- The number of the last commit, and the notes of the jobs that the commits after one have written.
--
-- ARGV: that commit's number, or '' for no notes. The notes may be too few, or of other commits.

local last = tonumber(redis.call('HGET', key('store'), 'commit')) or 0
local count = last - (tonumber(ARGV[1]) or last)
return { last, count > 0 and redis.call('LRANGE', key('changes'), whole(-count), -1) or {} }
