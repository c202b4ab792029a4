// The selected owner or block, as gpuviz/views/panels/details.py describes it.

const ownerDetails = ({place, module, folded_module, phase, stack}) => ({place, module, folded_module, phase, stack})

// A tile is a block or a hole in the segment map. Only a block has `block`, its index in the history.
function blockDetails({history, cursor, tile}) {
  if (!tile) return null
  const where = {address: `0x${tile.address.toString(16)}`, size: tile.size}
  const hole = {requested: 0, state: "free", age: null, lived: null, stream: null, pool: null, tensor: "", operator: null, owner: null}
  if (tile.block === undefined) return {...where, ...hole}
  const block = Object.fromEntries(Object.entries(history.blocks).map(([name, column]) => [name, column[tile.block]]))
  const [born, freeing, freed] = [block.born, block.freeing, block.freed].map((moment) => history.times[moment])
  const [{stream, pool}, [tensor, operator]] = [history.origins[block.origin], history.tensors[block.tensor]]
  return {
    ...where, stream, pool, tensor, operator,
    requested: block.requested,
    state: cursor < freeing ? "live" : cursor < freed ? "pending free" : "freed",
    age: block.older ? null : Math.max(cursor - born, 0) / 1e9,
    lived: block.older || freeing === Infinity ? null : (freeing - born) / 1e9,
    owner: ownerDetails(history.owners[block.owner]),
  }
}

// The driver's sample that is in force at the cursor. Before the first sample, it is that first one.
const driverAt = ({entry: {driver}, cursor}) => driver.findLast(({time}) => time <= cursor) ?? driver[0]
