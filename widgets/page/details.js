// The selected owner or block, as gpuviz/views/panels/details.py describes it.

const ownerDetails = ({place, module, folded_module, phase, stack}) => ({place, module, folded_module, phase, stack})

// A selected hole has no `index`.
function blockDetails({history, cursor, focus: {block}}) {
  if (!block) return null
  const {address, size: bytes, index, requested = 0, origin = 0, born = -Infinity, freeing, freed} = block
  const [{stream, pool}, [tensor, operator]] = [history.origins[origin], history.tensors[block.tensor] ?? ["", null]]
  const [role] = index === undefined ? [] : history.roles([index])
  const seconds = (time) => (Number.isFinite(time) ? time / 1e9 : null)
  return {
    address: `0x${address.toString(16)}`,
    size: bytes,
    requested,
    stream,
    pool,
    role: role ? history.groupings.role.names[role] : null,
    tensor,
    operator,
    state: index === undefined ? "free" : cursor < freeing ? "live" : cursor < freed ? "pending free" : "freed",
    age: seconds(Math.max(cursor - born, 0)),
    lived: seconds(freeing - born),
    owner: index === undefined ? null : ownerDetails(history.owners[block.owner]),
  }
}

// The driver's sample that is in force at the cursor. Before the first sample, it is that first one.
const driverAt = ({entry: {driver}, cursor}) => rowOf(driver, Math.max(after(driver.time, cursor) - 1, 0))
