/* From the wire to a receive ring: the switch's filters, RSS, and the descriptors (`union iavf_32byte_rx_desc`). */
#include "model.h"

enum {
	DONE = 1, END_OF_PACKET = 1 << 1, TAG_STRIPPED = 1 << 2, CHECKED = 1 << 3, HASHED = 3 << 12,
	IP_ERROR = 1 << 22, L4_ERROR = 1 << 23, OVERSIZE = 1 << 25, TYPE_SHIFT = 30, LEN_SHIFT = 38,
	DESCRIPTOR_LEN = 32, MOST_BUFFERS = 5, CRC_LEN = 4, TAG_LEN = 4, SHORTEST = 60, TCP = 6, UDP = 17,
};

static bool admits(const struct vf *vf, const uint8_t *frame, unsigned vlan)
{
	const struct settings *now = &vf->now;
	bool is_listed = !memcmp(frame, "\xff\xff\xff\xff\xff\xff", 6);

	for (unsigned i = 0; i < now->mac_count; i++)
		is_listed |= !memcmp(frame, now->macs[i], 6);
	if (vf->port_vlan ? vlan != vf->port_vlan : vlan && now->vlan_count && !now->vlans[vlan])
		return false;
	return is_listed || (frame[0] & 1 ? now->all_groups : now->all_stations);
}

/* The two words that describe a frame, but for its length and tag. */
static void describe(const struct vf *vf, const uint8_t *frame, unsigned len, uint64_t words[2])
{
	static uint8_t filled[LONGEST_FRAME];
	struct headers at = parse(frame, len);
	bool is_ipv4 = at.type == 0x0800, has_ports = at.l4 && !at.fragment && (at.protocol == TCP || at.protocol == UDP);
	/* Fragment, other, UDP, TCP: `libie_rx_pt_lut` and `enum iavf_filter_pctype`. */
	static const uint8_t types[2][4] = { { 88, 89, 90, 92 }, { 22, 23, 24, 26 } }, kinds[2][4] = { { 46, 45, 41, 43 }, { 36, 35, 31, 33 } };
	unsigned class = at.fragment ? 0 : !has_ports ? 1 : at.protocol == UDP ? 2 : 3, addresses = is_ipv4 ? 8 : 32;
	uint8_t input[36];

	words[0] = 0;
	words[1] = (uint64_t)(at.l3 ? types[is_ipv4][class] : 1) << TYPE_SHIFT;
	if (!at.l3)
		return;
	fill_checksums(memcpy(filled, frame, len), len, true, true);
	bool has_sum = has_ports && (at.protocol == TCP || !is_ipv4 || be16_at(frame + at.l4 + 6));

	if (at.l4 && at.end <= len)
		words[1] |= CHECKED | (memcmp(filled, frame, at.l4) ? IP_ERROR : 0) | (has_sum && memcmp(filled + at.l4, frame + at.l4, len - at.l4) ? L4_ERROR : 0);
	if (!(vf->now.hashed_kinds >> kinds[is_ipv4][class] & 1))
		return;
	memcpy(input, frame + at.l3 + (is_ipv4 ? 12 : 8), addresses);
	memcpy(input + addresses, frame + at.l4, 4);
	words[0] = (uint64_t)toeplitz(vf->now.key, input, addresses + 4 * has_ports) << 32;
	words[1] |= HASHED;
}

/* The card ignores the low three bits of a tail (`ice_release_rx_desc`). */
static unsigned room_in(struct vf *vf, const struct queue *queue)
{
	unsigned tail = LOAD(REGISTER(vf, RX_TAIL + 4 * (queue - vf->now.rx))) & ~7U;

	if (tail >= queue->size)
		complain(vf, "a receive tail of %u", tail);
	return queue->is_enabled && !vf->now.is_stopped && tail < queue->size ? (tail + queue->size - queue->head) % queue->size : 0;
}

/* Fills the next buffer, and returns its descriptor. */
static uint64_t *fill(struct vf *vf, struct queue *queue, const uint8_t *bytes, unsigned len)
{
	uint64_t *descriptor = reach(vf, queue->address + queue->head * DESCRIPTOR_LEN, DESCRIPTOR_LEN);

	if (descriptor && descriptor[1] & DONE)
		return complain(vf, "a receive descriptor was handed over with its old status"), NULL;
	void *buffer = descriptor ? reach(vf, descriptor[0], queue->buffer_len) : NULL;

	if (!buffer)
		return NULL;
	memcpy(buffer, bytes, len);
	queue->head = queue->head + 1 < queue->size ? queue->head + 1 : 0;
	return descriptor;
}

void arrive(struct vf *vf, const uint8_t *wire, unsigned len)
{
	static uint8_t frame[LONGEST_FRAME];
	bool is_tagged = be16_at(wire + 12) == 0x8100, strips = is_tagged && (vf->now.strips || vf->port_vlan);
	unsigned tci = is_tagged ? be16_at(wire + 14) : 0, cut = strips ? TAG_LEN : 0;
	uint64_t words[2];

	if (!vf->now.is_active || len + CRC_LEN > LONGEST_FRAME || !admits(vf, wire, tci & 0xfff))
		return;
	memcpy(frame, wire, 12);
	memcpy(frame + 12, wire + 12 + cut, len - 12 - cut);
	describe(vf, frame, len - cut, words);
	if (strips && !vf->port_vlan)
		words[0] |= tci << 16, words[1] |= TAG_STRIPPED;
	struct queue *queue = &vf->now.rx[(words[1] & HASHED) ? vf->now.table[(words[0] >> 32) % TABLE_LEN] : 0];

	vf->now.counts.rx_frames++;
	vf->now.counts.rx_bytes += len + CRC_LEN;
	if (!queue->is_enabled) {
		vf->now.counts.rx_discards++;
		return;
	}
	bool is_oversize = len + CRC_LEN > queue->longest + (vf->port_vlan ? TAG_LEN : 0) || len - cut > MOST_BUFFERS * queue->buffer_len;

	len = is_oversize ? SHORTEST : len - cut;
	if (room_in(vf, queue) * queue->buffer_len < len) {
		vf->now.counts.rx_discards++;
		return;
	}
	for (unsigned done = 0, part; done < len; done += part) {
		part = len - done < queue->buffer_len ? len - done : queue->buffer_len;
		struct write_back it = { fill(vf, queue, frame + done, part), { 0, DONE | (uint64_t)part << LEN_SHIFT } };

		if (!it.at)
			return;
		if (done + part == len)
			it.words[0] = words[0], it.words[1] |= words[1] | END_OF_PACKET | (is_oversize ? OVERSIZE : 0);
		if (vf->spoils_descriptor)
			it.words[1] |= 0x3fffULL << LEN_SHIFT, vf->spoils_descriptor = false;
		write_back(vf, queue, it, queue->head % 4 == 0);
	}
}

/* For measuring a driver's cost: fills a batch of queue 0 once that has room, and hands over its first descriptor last. */
bool generate(struct vf *vf)
{
	static uint8_t frame[SHORTEST] = { 2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, 64, UDP, 0, 0, 198, 18, 0, 1, 198, 18, 0, 2, 0, 9, 0, 9, 0, 26 };
	struct queue *queue = &vf->now.rx[0];
	uint64_t words[2], *first = NULL;

	if (!queue->is_enabled || room_in(vf, queue) < vf->batch)
		return queue->is_enabled;
	fill_checksums(frame, SHORTEST, true, true);
	describe(vf, frame, SHORTEST, words);
	words[1] |= DONE | END_OF_PACKET | (uint64_t)SHORTEST << LEN_SHIFT;
	for (unsigned i = 0; i < vf->batch; i++) {
		uint64_t *descriptor = fill(vf, queue, frame, SHORTEST);

		if (!descriptor)
			return false;
		descriptor[0] = words[0];
		if (first)
			STORE(&descriptor[1], words[1]);
		first = first ?: descriptor;
	}
	STORE(&first[1], words[1]);
	vf->now.counts.rx_frames += vf->batch;
	return true;
}
