/* From a transmit ring to the wire (`iavf_tx_map`). A descriptor that breaks a limit stops the function, as an attack does. */
#include "model.h"

enum {
	TYPE = 0xf, CONTEXT = 1, DONE = 0xf, END_OF_PACKET = 1 << 4, REPORT = 1 << 5, ADD_CRC = 1 << 6, INSERT_TAG = 1 << 7, SEGMENT = 1 << 4,
	IPV6 = 1, IPV4 = 2, IPV4_WITH_SUM = 3, TCP = 1, UDP = 3,
	DESCRIPTOR_LEN = 16, MOST_PARTS = 8, SHORTEST = 17, PADDED = 60, TAG_LEN = 4, LONGEST_PACKET = 1 << 18,
};
#define BITS(word, shift, width) ((unsigned)((word) >> (shift)) & ((1U << (width)) - 1))

struct packet {
	struct vf *vf;
	uint64_t context, commands;
	unsigned len, parts, ends[256];
	uint8_t bytes[LONGEST_PACKET];
};

static bool refuse(struct vf *vf, const char *why)
{
	complain(vf, "malicious driver detected: %s", why);
	vf->now.is_stopped = true;
	return false;
}

static unsigned sum_of(unsigned sum, const uint8_t *bytes, unsigned len)
{
	for (unsigned i = 0; i < len; i++)
		sum += bytes[i] << (i % 2 ? 0 : 8), sum = (sum & 0xffff) + (sum >> 16);
	return sum;
}

static void put_on_wire(void *user, const uint8_t *bytes, unsigned len)
{
	static uint8_t frame[LONGEST_FRAME + TAG_LEN];
	const struct packet *packet = user;
	struct vf *vf = packet->vf;
	unsigned added = vf->port_vlan || packet->commands & INSERT_TAG ? TAG_LEN : 0;

	if (len + added > LONGEST_FRAME - 4 || (vf->port_vlan && packet->commands & INSERT_TAG)) {
		refuse(vf, "a frame is too long, or has a tag inserted beside the port's");
		return;
	}
	vf->now.counts.tx_frames++;
	vf->now.counts.tx_bytes += len + added;
	if (vf->batch)
		return;
	memset(frame, 0, PADDED);
	memcpy(frame, bytes, 12);
	put_be16(frame + 12, 0x8100);
	put_be16(frame + 14, vf->port_vlan ?: packet->commands >> 48);
	memcpy(frame + 12 + added, bytes + 12, len - 12);
	wire_send(vf, frame, len + added < PADDED ? PADDED : len + added);
}

/* `__iavf_chk_linearize`: the headers count as a part of every frame. */
static bool send_segments(struct packet *packet, unsigned l3, unsigned l4, unsigned headers)
{
	unsigned size = BITS(packet->context, 50, 14), network = BITS(packet->commands, 9, 2);
	const uint8_t *bytes = packet->bytes;
	unsigned pseudo = network == IPV6 ? sum_of(6, bytes + l3 + 8, 32) : sum_of(6, bytes + l3 + 12, 8);

	if (size < 64 || size > 9668 || BITS(packet->context, 30, 18) != packet->len - headers || BITS(packet->commands, 12, 2) != TCP || network == IPV4)
		return refuse(packet->vf, "a request for segmentation has wrong sizes or types");
	if (headers != l4 + 4 * (bytes[l4 + 12] >> 4) || be16_at(bytes + l4 + 16) != pseudo)
		return refuse(packet->vf, "a request for segmentation has the wrong TCP length, or pseudo-header sum");
	for (unsigned start = headers; start < packet->len; start += size) {
		unsigned parts = 1;

		for (unsigned i = 0; i < packet->parts; i++)
			parts += packet->ends[i] > start && (i ? packet->ends[i - 1] : 0) < start + size;
		if (parts > MOST_PARTS)
			return refuse(packet->vf, "a segment has too many parts");
	}
	segment(bytes, packet->len, size, put_on_wire, packet);
	return true;
}

/* The card finds the headers by the descriptor, and adds to the sums that they have. */
static bool send_packet(struct packet *packet)
{
	uint64_t commands = packet->commands;
	unsigned network = BITS(commands, 9, 2), transport = BITS(commands, 12, 2), len = packet->len;
	unsigned l3 = 2 * BITS(commands, 16, 7), l4 = l3 + 4 * BITS(commands, 23, 7), headers = l4 + 4 * BITS(commands, 30, 4);
	uint8_t *bytes = packet->bytes;

	if (len < SHORTEST || !(commands & ADD_CRC))
		return refuse(packet->vf, "a frame is too short, or does not ask for a CRC");
	if ((network || transport) && (headers > len || bytes[l3] >> 4 != (network == IPV6 ? 6 : 4) || !network || headers - l4 < (transport == TCP ? 20U : transport ? 8 : 0)))
		return refuse(packet->vf, "the lengths or types of its headers are wrong");
	if (packet->context & SEGMENT)
		return send_segments(packet, l3, l4, headers);
	if (packet->parts > MOST_PARTS)
		return refuse(packet->vf, "a frame has too many parts");
	if (network == IPV4_WITH_SUM)
		put_be16(bytes + l3 + 10, ~sum_of(0, bytes + l3, l4 - l3));
	if (transport) {
		unsigned sum = ~sum_of(0, bytes + l4, len - l4) & 0xffff;

		put_be16(bytes + l4 + (transport == TCP ? 16 : 6), !sum && transport == UDP ? 0xffff : sum);
	}
	put_on_wire(packet, bytes, len);
	return true;
}

static bool add_descriptor(struct packet *packet, const uint64_t *descriptor)
{
	unsigned len = BITS(descriptor[1], 34, 14);

	if ((descriptor[1] & TYPE) == CONTEXT && !packet->parts)
		return packet->context = descriptor[1], true;
	if (descriptor[1] & TYPE || !len || len > LONGEST_PACKET - packet->len || packet->parts == LENGTH(packet->ends))
		return refuse(packet->vf, "a descriptor has the wrong type or length");
	const void *part = reach(packet->vf, descriptor[0], len);

	if (!part)
		return false;
	if (!packet->parts)
		packet->commands = descriptor[1];
	memcpy(packet->bytes + packet->len, part, len);
	packet->ends[packet->parts++] = packet->len += len;
	return true;
}

static void run_queue(struct vf *vf, struct queue *queue, unsigned tail)
{
	static struct packet packet;

	packet.vf = vf;
	packet.context = packet.len = packet.parts = 0;
	while (queue->head != tail && !vf->now.is_stopped) {
		uint64_t *descriptor = reach(vf, queue->address + queue->head * DESCRIPTOR_LEN, DESCRIPTOR_LEN);

		if (!descriptor || !add_descriptor(&packet, descriptor))
			return;
		queue->head = queue->head + 1 < queue->size ? queue->head + 1 : 0;
		if (descriptor[1] & TYPE || !(descriptor[1] & END_OF_PACKET))
			continue;
		if (!send_packet(&packet))
			return;
		packet.context = packet.len = packet.parts = 0;
		/* DPDK gives its transmit queues no vector, and they are written back all the same. */
		if (descriptor[1] & REPORT)
			write_back(vf, queue, (struct write_back){ descriptor, { descriptor[0], DONE } }, queue->vector < 0 || queue->head % 4 == 0);
	}
	if ((packet.parts || packet.context) && !vf->now.is_stopped)
		refuse(vf, "the tail is within a packet");
}

void run_sends(struct vf *vf)
{
	for (unsigned i = 0; i < vf->pairs && !vf->is_hung; i++) {
		struct queue *queue = &vf->now.tx[i];
		unsigned tail = queue->is_enabled ? LOAD(REGISTER(vf, TX_TAIL + 4 * i)) : queue->head;

		if (tail != queue->head && (tail < queue->size || refuse(vf, "the tail is beyond the ring")))
			run_queue(vf, queue, tail);
	}
}
