/* The PF's driver: what Linux's i40e and ice answer to each virtchnl message (include/linux/avf/virtchnl.h). */
#include "model.h"

enum {
	VERSION = 1, RESET_VF, GET_RESOURCES, CONFIG_QUEUES = 6, CONFIG_IRQ_MAP, ENABLE_QUEUES, DISABLE_QUEUES, ADD_MAC, DEL_MAC, ADD_VLAN, DEL_VLAN,
	PROMISCUOUS, GET_STATS, EVENT = 17, RSS_KEY = 23, RSS_LUT, GET_HENA, SET_HENA, ENABLE_STRIPPING, DISABLE_STRIPPING, REQUEST_QUEUES,
};
enum { L2 = 1, WB_ON_ITR = 1 << 5, REQ_QUEUES = 1 << 6, ADV_LINK_SPEED = 1 << 7, VLAN = 1 << 16, RSS_PF = 1 << 19 };
enum { LINK_CHANGE = 1, RESET_IMPENDING = 2, BAD_PARAMETER = -5, NOT_SUPPORTED = -64, VSI = 7, IN_PROGRESS = 0, VF_ACTIVE = 2 };
/* Of the kinds of packet that RSS can hash, only an X722 has these. */
static const uint64_t ALL_KINDS = 0xffULL << 29 | 0xffULL << 39, X722_KINDS = 0xbULL << 29 | 0xbULL << 39, L2_KIND = 1ULL << 63;

#define FIELD(type, offset) ({ type value; memcpy(&value, body + (offset), sizeof(value)); value; })
#define U16(offset) FIELD(uint16_t, offset)
#define U32(offset) FIELD(uint32_t, offset)
#define U64(offset) FIELD(uint64_t, offset)

void announce_link(struct vf *vf)
{
	/* Bit 6 stands for 25 Gbit/s. */
	uint32_t event[4] = { LINK_CHANGE, vf->now.features & ADV_LINK_SPEED ? 25000 : 1 << 6, vf->is_link_up };

	if (vf->now.is_active)
		send_to_vf(vf, EVENT, 0, event, sizeof(event));
}

void reset(struct vf *vf, bool is_announced, unsigned lasting_milliseconds)
{
	uint64_t ends = milliseconds() + lasting_milliseconds;

	if (is_announced)
		send_to_vf(vf, EVENT, 0, (uint32_t[4]){ RESET_IMPENDING }, 16);
	memset(&vf->now, 0, sizeof(vf->now));
	vf->is_hung = false;
	vf->reset_ends = ends > vf->reset_ends ? ends : vf->reset_ends;
	if (!vf->bar || vf->is_removed)
		return;
	STORE(REGISTER(vf, RSTAT), IN_PROGRESS);
	STORE(REGISTER(vf, ARQ_LEN), 0);
	memset(vf->bar, 0, BAR_LEN);
	finish_reset(vf);
}

void finish_reset(struct vf *vf)
{
	if (vf->reset_ends && milliseconds() >= vf->reset_ends) {
		vf->reset_ends = 0;
		STORE(REGISTER(vf, RSTAT), VF_ACTIVE);
	}
}

/* `virtchnl_vc_validate_vf_msg`: a list has room for one item more than it counts. */
static bool has_right_length(uint32_t operation, const uint8_t *body, size_t len)
{
	static const struct { uint8_t fixed, item, count_at; } shapes[] = {
		[VERSION] = { 8, 0, 0 }, [GET_RESOURCES] = { 4, 0, 0 }, [CONFIG_QUEUES] = { 72, 64, 2 }, [CONFIG_IRQ_MAP] = { 14, 12, 0 },
		[ENABLE_QUEUES] = { 12, 0, 0 }, [DISABLE_QUEUES] = { 12, 0, 0 }, [ADD_MAC] = { 12, 8, 2 }, [DEL_MAC] = { 12, 8, 2 },
		[ADD_VLAN] = { 6, 2, 2 }, [DEL_VLAN] = { 6, 2, 2 }, [PROMISCUOUS] = { 4, 0, 0 }, [GET_STATS] = { 12, 0, 0 },
		[RSS_KEY] = { 5, 1, 2 }, [RSS_LUT] = { 5, 1, 2 }, [SET_HENA] = { 8, 0, 0 }, [REQUEST_QUEUES] = { 2, 0, 0 },
	};
	size_t fixed = shapes[operation].fixed, item = shapes[operation].item;
	size_t count = item && len >= fixed ? U16(shapes[operation].count_at) : 0;

	return len == fixed + item * count && (count || !item);
}

static void give_resources(struct vf *vf, uint32_t wanted)
{
	struct {
		uint16_t vsis, pairs, vectors, longest;
		uint32_t features, key_len, table_len;
		uint16_t vsi, vsi_pairs;
		uint32_t vsi_type;
		uint16_t handle;
		uint8_t mac[6];
	} resources = { 1, vf->pairs, vf->is_ice ? MAX_VECTORS : 5, LONGEST_FRAME - (vf->port_vlan ? 4 : 0), 0, KEY_LEN, TABLE_LEN, VSI, vf->pairs, 6, 0, { 0 } };

	/* `i40e_vc_get_vf_resources_msg` answers once for each reset, and forgets an address that the VF chose. */
	if (!vf->is_ice && vf->now.is_active)
		return send_to_vf(vf, GET_RESOURCES, BAD_PARAMETER, NULL, 0);
	if (!vf->is_ice && !vf->has_fixed_mac)
		memset(vf->mac, 0, 6);
	memcpy(resources.mac, vf->mac, 6);
	if (memcmp(vf->mac, (uint8_t[6]){ 0 }, 6) && !vf->now.mac_count)
		memcpy(vf->now.macs[vf->now.mac_count++], vf->mac, 6);
	resources.features = L2 | (wanted & (REQ_QUEUES | ADV_LINK_SPEED | RSS_PF | (vf->is_ice ? WB_ON_ITR : 0) | (vf->port_vlan ? 0 : VLAN)));
	/* `ice_vf_init_vlan_stripping`, and a key and table of the PF's choosing. */
	vf->now.strips = resources.features & VLAN;
	vf->now.hashed_kinds = ALL_KINDS;
	memset(vf->now.key, 0x5a, KEY_LEN);
	for (unsigned i = 0; i < TABLE_LEN; i++)
		vf->now.table[i] = i % vf->pairs;
	vf->now.features = resources.features;
	vf->now.is_active = true;
	send_to_vf(vf, GET_RESOURCES, 0, &resources, sizeof(resources));
	announce_link(vf);
}

/* `ice_vc_cfg_qs_msg` skips a ring of size 0. `i40e_config_vsi_rx_queue` checks the rest of it all the same. */
static bool configure_pair(struct vf *vf, const uint8_t *body)
{
	unsigned number = U16(2), tx_size = U16(4), rx_size = U32(28), buffer_len = U32(36), longest = U32(40);
	bool checks_rx = rx_size || !vf->is_ice;

	if (U16(0) != VSI || U16(24) != VSI || U16(26) != number || number >= vf->pairs || U16(6) || (U64(8) | U64(48)) % 128)
		return false;
	if (tx_size % 32 || rx_size % 32 || tx_size > 8160 || rx_size > 8160 || tx_size == 32 || rx_size == 32)
		return false;
	if (checks_rx && (buffer_len > 16256 || longest < 64 || longest > LONGEST_FRAME - (vf->port_vlan ? 4U : 0)))
		return false;
	vf->now.tx[number] = (struct queue){ .address = U64(8), .size = tx_size, .vector = -1 };
	vf->now.rx[number] = (struct queue){ .address = U64(48), .size = rx_size, .buffer_len = buffer_len / 128 * 128, .longest = longest, .vector = -1 };
	return true;
}

/* `ice_vc_cfg_irq_map_msg` keeps vector 0 for the admin queue. */
static bool map_vector(struct vf *vf, const uint8_t *body)
{
	unsigned vector = U16(2), queues = U16(4) | U16(6);

	if (U16(0) != VSI || vector >= (vf->is_ice ? MAX_VECTORS : 5) || (vf->is_ice && !vector && queues) || queues >> vf->pairs)
		return false;
	for (unsigned i = 0; i < MAX_QUEUES; i++) {
		if (U16(4) >> i & 1)
			vf->now.rx[i].vector = vector;
		if (U16(6) >> i & 1)
			vf->now.tx[i].vector = vector;
	}
	return true;
}

static bool switch_queues(struct vf *vf, struct queue *queues, uint32_t chosen, bool is_on)
{
	for (unsigned i = 0; i < 32; i++) {
		if (!(chosen >> i & 1))
			continue;
		if (i >= vf->pairs || (is_on && !queues[i].size))
			return false;
		flush(vf, &queues[i]);
		queues[i].is_enabled = is_on;
	}
	return true;
}

/* `i40e_check_vf_permission` */
static bool change_mac(struct vf *vf, const uint8_t *mac, bool is_on)
{
	struct settings *now = &vf->now;
	bool is_own = !memcmp(mac, vf->mac, 6), is_group = mac[0] & 1;
	unsigned at = 0;

	if (!memcmp(mac, (uint8_t[6]){ 0 }, 6) || !memcmp(mac, "\xff\xff\xff\xff\xff\xff", 6))
		return false;
	while (at < now->mac_count && memcmp(now->macs[at], mac, 6))
		at++;
	if (!is_on && at < now->mac_count && !(is_own && vf->has_fixed_mac))
		memmove(now->macs[at], now->macs[--now->mac_count], 6);
	if (!is_on || at < now->mac_count)
		return true;
	if ((!vf->is_trusted && vf->has_fixed_mac && !is_group && !is_own) || now->mac_count >= (vf->is_trusted ? MAX_MACS : 18))
		return false;
	memcpy(now->macs[now->mac_count++], mac, 6);
	if (mac[6] == 1 && !vf->has_fixed_mac)
		memcpy(vf->mac, mac, 6);
	return true;
}

/* `ice_vc_process_vlan_msg` ignores too many, and `i40e_vc_add_vlan_msg` turns stripping on. */
static bool change_vlan(struct vf *vf, unsigned vlan, bool is_on)
{
	if (vlan > 4095 || vf->port_vlan)
		return false;
	vf->now.strips |= is_on && !vf->is_ice;
	if (vlan && vf->now.vlans[vlan] != is_on && (!is_on || vf->is_trusted || vf->now.vlan_count < 7)) {
		vf->now.vlans[vlan] = is_on;
		vf->now.vlan_count += is_on ? 1 : -1;
	}
	return true;
}

/* `i40e_vc_request_queues_msg` */
static void request_queues(struct vf *vf, uint16_t wanted)
{
	uint16_t most = vf->pairs + vf->spare_pairs;

	if (wanted > most)
		return send_to_vf(vf, REQUEST_QUEUES, 0, &most, sizeof(most));
	vf->spare_pairs = most - wanted;
	vf->pairs = wanted;
	reset(vf, true, 20);
}

static void give_stats(struct vf *vf)
{
	__typeof__(vf->now.counts) *counts = &vf->now.counts;
	/* The count of discards starts near the end of its 32 bits, where i40e lets it wrap. */
	uint64_t stats[12] = {
		[0] = counts->rx_bytes, [1] = counts->rx_frames, [4] = (uint32_t)(counts->rx_discards - 10),
		[6] = counts->tx_bytes, [7] = counts->tx_frames, [11] = counts->tx_errors,
	};

	send_to_vf(vf, GET_STATS, 0, stats, sizeof(stats));
}

/* Those that are answered with only a status. */
static bool obey(struct vf *vf, uint32_t operation, const uint8_t *body)
{
	struct settings *now = &vf->now;
	bool is_done = true;

	switch (operation) {
	case CONFIG_QUEUES:
		for (unsigned i = 0; i < U16(2); i++)
			is_done &= configure_pair(vf, body + 8 + 64 * i);
		return is_done;
	case CONFIG_IRQ_MAP:
		for (unsigned i = 0; i < U16(0); i++)
			is_done &= map_vector(vf, body + 2 + 12 * i);
		return is_done;
	case ENABLE_QUEUES:
	case DISABLE_QUEUES:
		is_done = (U32(4) | U32(8)) && switch_queues(vf, now->rx, U32(4), operation == ENABLE_QUEUES);
		return is_done && switch_queues(vf, now->tx, U32(8), operation == ENABLE_QUEUES);
	case ADD_MAC:
	case DEL_MAC:
		for (unsigned i = 0; i < U16(2) && is_done; i++)
			is_done = change_mac(vf, body + 4 + 8 * i, operation == ADD_MAC);
		return is_done;
	case ADD_VLAN:
	case DEL_VLAN:
		for (unsigned i = 0; i < U16(2) && is_done; i++)
			is_done = change_vlan(vf, U16(4 + 2 * i), operation == ADD_VLAN);
		return is_done;
	case PROMISCUOUS:
		/* Both PFs tell a function that they do not trust that all is well. */
		now->all_stations = vf->is_trusted && U16(2) & 1;
		now->all_groups = vf->is_trusted && U16(2) & 2;
		return true;
	case RSS_KEY:
		return U16(2) == KEY_LEN && memcpy(now->key, body + 4, KEY_LEN);
	case RSS_LUT:
		for (unsigned i = 0; i < U16(2); i++)
			is_done &= body[4 + i] < vf->pairs;
		return is_done && U16(2) == TABLE_LEN && memcpy(now->table, body + 4, TABLE_LEN);
	case SET_HENA:
		/* `ice_add_avf_rss_cfg` */
		now->hashed_kinds = U64(0);
		return !vf->is_ice || !(U64(0) & ~ALL_KINDS);
	default:
		now->strips = operation == ENABLE_STRIPPING && now->features & VLAN;
		return now->features & VLAN;
	}
}

void handle_message(struct vf *vf, uint32_t operation, const uint8_t *body, size_t len)
{
	static const uint32_t known = 0x3f80ffce, names_vsi = 0x0180ff40;

	if (vf->loses_message) {
		vf->loses_message = false;
		return;
	}
	/* The `ice_vc_process_vf_msg` of Linux 5.10 lacks two. */
	if (operation > REQUEST_QUEUES || !(known >> operation & 1) || (vf->is_old && (operation == GET_HENA || operation == SET_HENA)))
		return send_to_vf(vf, operation, NOT_SUPPORTED, NULL, 0);
	if (!has_right_length(operation, body, len) || (names_vsi >> operation & 1 && U16(0) != VSI) || (operation > GET_RESOURCES && !vf->now.is_active)) {
		complain(vf, "the message %u of %zu bytes is malformed, or comes too early", operation, len);
		return send_to_vf(vf, operation, BAD_PARAMETER, NULL, 0);
	}
	/* A PF is slower than the wire. */
	move_frames();
	switch (operation) {
	case VERSION:
		return send_to_vf(vf, VERSION, 0, (uint32_t[]){ 1, 1 }, 8);
	case RESET_VF:
		return reset(vf, false, 20);
	case GET_RESOURCES:
		return give_resources(vf, U32(0));
	case GET_STATS:
		return give_stats(vf);
	case GET_HENA:
		return send_to_vf(vf, GET_HENA, 0, &(uint64_t){ vf->is_ice ? ALL_KINDS : (ALL_KINDS & ~X722_KINDS) | L2_KIND }, 8);
	case REQUEST_QUEUES:
		return request_queues(vf, U16(0));
	}
	send_to_vf(vf, operation, obey(vf, operation, body) ? 0 : BAD_PARAMETER, NULL, 0);
	if (operation == ENABLE_QUEUES)
		announce_link(vf);
}
