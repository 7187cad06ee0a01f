-- Fair share: each user's decayed usage, and undecayed totals for each user and UTC day.
--
-- An account holds usage in card-seconds as of `at`, and the rates at which it is being charged:
-- cost and gpus in millionths of a card, cpus in thousandths of a core.

local DAY_MS = 86400000
-- A longer gap between two charges is entered on the first of these days.
local DAYS_AT_MOST = 366

local function is_account(account)
  return has_numbers(account, { 'usage', 'at', 'cost', 'cpus', 'gpus' })
end

local function are_totals(totals)
  return has_numbers(totals, { 'gpu_seconds', 'cpu_seconds', 'jobs' })
end

local function open_accounts(now, half_life_ms)
  local accounts, days = open_objects('accounts', is_account), {}
  local book = {}

  local function totals_of(day, user)
    days[day] = days[day] or open_objects('usage:' .. day, are_totals)
    local totals = days[day].get(user) or { gpu_seconds = 0, cpu_seconds = 0, jobs = 0 }
    days[day].set(user, totals)
    return totals
  end

  local function add_to_day(day, user, account, ms, jobs)
    local totals = totals_of(day, user)
    totals.gpu_seconds = totals.gpu_seconds + account.gpus / 1e6 * ms / 1000
    totals.cpu_seconds = totals.cpu_seconds + account.cpus / 1000 * ms / 1000
    totals.jobs = totals.jobs + jobs
  end

  function book.add_card_use(user, measured_ms, used_ms)
    local totals = totals_of(math.floor(now / DAY_MS), user)
    totals.gpu_measured_seconds = (totals.gpu_measured_seconds or 0) + measured_ms / 1000
    totals.gpu_used_seconds = (totals.gpu_used_seconds or 0) + used_ms / 1000
  end

  -- Brings a user's account up to now, and gives it.
  function book.charge(user, jobs)
    local account = accounts.get(user) or { usage = 0, at = now, cost = 0, cpus = 0, gpus = 0 }
    local today = math.floor(now / DAY_MS)
    if jobs > 0 then
      add_to_day(today, user, account, 0, jobs)
    end
    if now > account.at then
      local from = account.at
      if account.cost > 0 then
        for day = math.max(math.floor(from / DAY_MS), today - DAYS_AT_MOST), today do
          local to = math.min(now, (day + 1) * DAY_MS)
          add_to_day(day, user, account, to - from, 0)
          from = to
        end
      end
      -- Lua has no expm1, and 1 - exp(-x) loses its digits when x is tiny.
      local x = (now - account.at) / half_life_ms * math.log(2)
      local decayed = x < 1e-4 and x - x * x / 2 or 1 - math.exp(-x)
      local limit = account.cost / 1e6 * half_life_ms / 1000 / math.log(2)
      account.usage = account.usage + (limit - account.usage) * decayed
      account.at = now
    end
    accounts.set(user, account)
    return account
  end

  -- Starts charging for a booking if sign is 1, or stops if it is -1.
  function book.hold(user, held, sign)
    local account = book.charge(user, 0)
    for _, rate in ipairs({ 'cost', 'cpus', 'gpus' }) do
      account[rate] = math.max(0, account[rate] + sign * held[rate])
    end
  end

  function book.forget(user)
    accounts.set(user, false)
  end

  function book.write()
    accounts.write()
    for day, totals in pairs(days) do
      totals.write()
      redis.call('ZADD', key('usage'), day, day)
    end
  end

  return book
end
