"""The Redis keys of a stream, and the Lua scripts that use them. Each script is atomic and idempotent.

    <prefix><id>:info     A hash with these fields:
                            owner       the hash of the stream's owner
                            producer    the pub/sub channel of the producing process
                            lease       the time at which the producer's lease expires
                            ended       1 once the terminal event is stored, otherwise 0
                            stop        present if cancellation was requested
                            w<channel>  for each watching process, the time of its last read
    <prefix><id>:events   A string with one line per event.
    <prefix><id>:partial  The name of the events key while it ends inside an event, which older readers cannot parse.
    <prefix><key>:ids     A sorted set of the running streams with that key, scored by start time.

A script that creates a key also sets its expiry.

Events are written and read at byte offsets, and the producer can rewrite all of them. The data that remains after a
failover or an eviction is therefore always a prefix of the correct text.

Each process subscribes to its own channel. A message is either a space-separated list of the ids of changed streams,
or "!<id>" for a cancellation. Messages may be lost, so they only announce state that is also stored in the keys.
"""

from ._connection import CLOCK_PRELUDE

SHARED_BATCH_BYTES = 256 * 1024
PER_STREAM_BYTES = 1024
"""The bytes of events that one script call may transfer for each stream, in addition to `SHARED_BATCH_BYTES`.

All streams in the call share `SHARED_BATCH_BYTES`. The duration of a call therefore does not depend on the size of any
stream.
"""

# The start of each script for `Connection.run_batch`. `channel` is the pub/sub channel of the calling process.
_BATCH_PRELUDE = (
    CLOCK_PRELUDE
    + """
local items = cjson.decode(ARGV[1])
local prefix = ARGV[2]
local channel = ARGV[3]
local results = {}
"""
)

# Writes a chunk of each stream, renews its lease, and notifies the processes that have read it in the last second.
# The result for each item is a list:
#   is_stored          whether Redis had all bytes before `offset`, and accepted `text`
#   is_stop_requested  whether another process has requested cancellation
#   is_watched         whether another process is watching
#   write_error        the error with which Redis rejected `text`, or false
WRITE_SCRIPT = (
    _BATCH_PRELUDE
    + """
local lease_ms = ARGV[4]
local watcher_ttl_ms = 1000
local changed_ids_by_watcher = {}
for index, item in ipairs(items) do
  local stream_id, owner, offset, text, ended_flag, ttl_ms, key_hash, started_at = unpack(item)
  local info_key = prefix .. stream_id .. ':info'
  local events_key = prefix .. stream_id .. ':events'
  local partial_key = prefix .. stream_id .. ':partial'
  local text_key = events_key
  if redis.call('EXISTS', partial_key) == 1 then text_key = partial_key end
  local is_stored = redis.call('STRLEN', text_key) >= offset
  local write_error = false
  if is_stored and #text > 0 then
    local write_result = redis.pcall('SETRANGE', text_key, offset, text)
    if type(write_result) == 'table' then
      write_error = write_result.err
      is_stored = false
    else
      local new_text_key = partial_key
      if redis.call('GETRANGE', text_key, -1, -1) == '\\n' then new_text_key = events_key end
      if new_text_key ~= text_key then redis.call('RENAME', text_key, new_text_key) end
      text_key = new_text_key
    end
  end
  local stored_ended_flag = 0
  if is_stored then stored_ended_flag = ended_flag end
  redis.call('HSET', info_key,
    'owner', owner, 'producer', channel, 'lease', now_ms + lease_ms, 'ended', stored_ended_flag)
  redis.call('PEXPIRE', info_key, ttl_ms)
  redis.call('PEXPIRE', text_key, ttl_ms)
  if key_hash ~= '' then
    local ids_key = prefix .. key_hash .. ':ids'
    if ended_flag == 1 then
      redis.call('ZREM', ids_key, stream_id)
    else
      redis.call('ZADD', ids_key, started_at, stream_id)
    end
    redis.call('PEXPIRE', ids_key, ttl_ms)
  end
  local is_stop_requested = false
  local is_watched = false
  local fields = redis.call('HGETALL', info_key)
  for field_index = 1, #fields, 2 do
    local field = fields[field_index]
    if field == 'stop' then is_stop_requested = true end
    if field:sub(1, 1) == 'w' and now_ms - fields[field_index + 1] < watcher_ttl_ms then
      is_watched = true
      if #text > 0 then
        changed_ids_by_watcher[field] = changed_ids_by_watcher[field] or {}
        table.insert(changed_ids_by_watcher[field], stream_id)
      end
    end
  end
  results[index] = {is_stored, is_stop_requested, is_watched, write_error}
end
for field, stream_ids in pairs(changed_ids_by_watcher) do
  redis.pcall('PUBLISH', field:sub(2), table.concat(stream_ids, ' '))
end
return cjson.encode(results)"""
)

# Reads each stream from `offset`, and records the calling process as a watcher. The result for each item is false if
# the stream is unknown, and otherwise [text, has_ended, is_lease_expired, has_more].
# A failure to record the watcher is ignored, so that a Redis that is out of memory can still be read. The exception is
# READONLY, which makes the caller reconnect to the new primary. Truncated text ends at a UTF-8 character boundary.
READ_SCRIPT = (
    _BATCH_PRELUDE
    + """
local shared_bytes = tonumber(ARGV[4])
local per_stream_bytes = tonumber(ARGV[5])
for index, item in ipairs(items) do
  local stream_id, owner, offset = unpack(item)
  local info_key = prefix .. stream_id .. ':info'
  local stored_owner, ended_flag, lease_expiry_ms = unpack(redis.call('HMGET', info_key, 'owner', 'ended', 'lease'))
  results[index] = false
  if stored_owner == owner then
    local watch_result = redis.pcall('HSET', info_key, 'w' .. channel, now_ms)
    if type(watch_result) == 'table' and watch_result.err:find('READONLY') then return watch_result end
    local max_bytes = shared_bytes + per_stream_bytes
    local text = redis.call('GETRANGE', prefix .. stream_id .. ':events', offset, offset + max_bytes)
    local has_more = #text > max_bytes
    if has_more then
      while max_bytes > 1 and bit.band(text:byte(max_bytes + 1), 0xC0) == 0x80 do max_bytes = max_bytes - 1 end
      text = text:sub(1, max_bytes)
    end
    shared_bytes = shared_bytes - math.max(0, #text - per_stream_bytes)
    results[index] = {text, ended_flag == '1', tonumber(lease_expiry_ms) < now_ms, has_more}
  end
end
return cjson.encode(results)"""
)

# Requests cancellation of the stream in the only item. Its result is false if the stream is unknown, and otherwise
# [was_running].
CANCEL_SCRIPT = (
    _BATCH_PRELUDE
    + """
local stream_id, owner = unpack(items[1])
local info_key = prefix .. stream_id .. ':info'
local stored_owner, ended_flag, lease_expiry_ms, producer_channel =
  unpack(redis.call('HMGET', info_key, 'owner', 'ended', 'lease', 'producer'))
if stored_owner ~= owner then return '[false]' end
if ended_flag == '1' then return '[[false]]' end
redis.call('HSET', info_key, 'stop', 1)
redis.pcall('PUBLISH', producer_channel, '!' .. stream_id)
return cjson.encode({{tonumber(lease_expiry_ms) >= now_ms}})"""
)

# Returns the ids of the running streams whose key hash is the only item and whose lease is valid, newest first.
# An empty list is a special case, because cjson encodes an empty table as an object.
FIND_SCRIPT = (
    _BATCH_PRELUDE
    + """
local key_hash = items[1]
for _, stream_id in ipairs(redis.call('ZREVRANGE', prefix .. key_hash .. ':ids', 0, -1)) do
  local lease_expiry_ms = redis.call('HGET', prefix .. stream_id .. ':info', 'lease')
  if lease_expiry_ms and tonumber(lease_expiry_ms) >= now_ms then table.insert(results, stream_id) end
end
if #results == 0 then return '[]' end
return cjson.encode(results)"""
)

# Removes the stream id ARGV[1] from the `:ids` set KEYS[1].
REMOVE_ID_SCRIPT = "redis.call('ZREM', KEYS[1], ARGV[1])"
