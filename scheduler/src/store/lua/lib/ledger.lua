-- Occupancy. A slot is anything with a capacity: a worker's cores or memory, a card's memory, a
-- named resource. Each function takes one entry of a commit, and gives a refusal or nothing.

local function is_booking(booking)
  for _, part in ipairs(booking.amounts) do
    if type(part[1]) ~= 'string' or type(part[2]) ~= 'number' then
      return false
    end
  end
  return type(booking.user) == 'string' and has_numbers(booking.held, { 'cost', 'cpus', 'gpus' })
end

local function open_ledger(accounts)
  local capacity, booked = open_numbers('capacity'), open_numbers('booked')
  local bookings = open_objects('bookings', is_booking)
  local ledger = {}

  local function add(slot, amount)
    local total = (booked.get(slot) or 0) + amount
    booked.set(slot, total > 0 and total)
    return total
  end

  function ledger.capacity(entry)
    capacity.set(entry.slot, entry.total > 0 and entry.total)
  end

  function ledger.book(entry)
    if bookings.get(entry.token) then
      return { 'double_booking', entry.token }
    end
    for _, part in ipairs(entry.amounts) do
      local slot, amount = part[1], part[2]
      if amount <= 0 or add(slot, amount) > (capacity.get(slot) or 0) then
        return { 'overbooked', slot }
      end
    end
    bookings.set(entry.token, { user = entry.user, amounts = entry.amounts, held = entry.held })
    accounts.hold(entry.user, entry.held, 1)
  end

  function ledger.release(entry)
    local booking = bookings.get(entry.token)
    if booking then
      for _, part in ipairs(booking.amounts) do
        add(part[1], -part[2])
      end
      accounts.hold(booking.user, booking.held, -1)
    elseif not bookings.is_unreadable(entry.token) then
      return { 'stale_token', entry.token }
    end
    bookings.set(entry.token, false)
  end

  function ledger.charge(entry)
    accounts.charge(entry.user, entry.jobs)
  end

  function ledger.card_use(entry)
    accounts.add_card_use(entry.user, entry.measured_ms, entry.used_ms)
  end

  function ledger.forget(entry)
    accounts.forget(entry.user)
  end

  function ledger.write()
    capacity.write()
    booked.write()
    bookings.write()
    accounts.write()
  end

  return ledger
end
