package millrace;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.paritytrading.nassau.moldudp64.MoldUDP64Client;
import com.paritytrading.nassau.moldudp64.MoldUDP64ClientState;
import com.paritytrading.nassau.moldudp64.MoldUDP64ClientStatusListener;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.DatagramChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Nassau's MoldUDP64 client follows a line that goes to a unicast address on loopback. */
class NassauTest implements MoldUDP64ClientStatusListener {
  private final List<String> messages = new ArrayList<>();
  private final List<MoldUDP64ClientState> states = new ArrayList<>();

  @Test
  void joinsLateAndRepairsALostPacket(@TempDir Path folder) throws Exception {
    try (var channel = DatagramChannel.open().bind(new InetSocketAddress("127.0.0.1", 0))) {
      var table = "[[multicast]]\ntopic = 't'\naddress = '127.0.0.1:%d'\nrequest_port = 0";
      Files.writeString(folder.resolve("p.toml"), table.formatted(channel.socket().getLocalPort()));
      var broker = new Broker(folder, "millrace.policy.file=p.toml");
      try {
        follow(broker, channel);
      } finally {
        broker.stop();
      }
    }
  }

  private void follow(Broker broker, DatagramChannel channel) throws Exception {
    var requests = new InetSocketAddress("127.0.0.1", broker.portAfter("requests for gaps \\S+"));
    var client =
        new MoldUDP64Client(
            channel, requests, it -> messages.add(UTF_8.decode(it).toString()), this);
    publishAndLose(broker, channel, 1, 2000);
    receive(client, 2000);
    broker.publish("t", events(2001, 2500));
    receive(client, 2500);
    publishAndLose(broker, channel, 2501, 2510);
    broker.publish("t", events(2511, 3000));
    receive(client, 3000);
    assertEquals(IntStream.rangeClosed(1, 3000).mapToObj(Integer::toString).toList(), messages);
    assertTrue(
        states.containsAll(List.of(MoldUDP64ClientState.BACKFILL, MoldUDP64ClientState.GAP_FILL)),
        states::toString);
  }

  private static List<String> events(int first, int last) {
    var event =
        "{'specversion':'1.0','id':'%d','source':'/','type':'t','data':%d}".replace('\'', '"');
    return IntStream.rangeClosed(first, last).mapToObj(it -> event.formatted(it, it)).toList();
  }

  /** Discards packets until one has ended with the last of these events. */
  private static void publishAndLose(Broker broker, DatagramChannel channel, int first, int last)
      throws Exception {
    broker.publish("t", events(first, last));
    var packet = ByteBuffer.allocate(1400);
    do {
      channel.receive(packet.clear());
    } while (packet.getLong(10) + packet.getShort(18) <= last);
  }

  private void receive(MoldUDP64Client client, int count) throws Exception {
    while (messages.size() < count) {
      client.receive();
    }
  }

  @Override
  public void state(MoldUDP64Client client, MoldUDP64ClientState next) {
    states.add(next);
  }

  @Override
  public void downstream(MoldUDP64Client client, long sequence, int count) {}

  @Override
  public void request(MoldUDP64Client client, long sequence, int count) {}

  @Override
  public void endOfSession(MoldUDP64Client client) {
    throw new AssertionError("the session has ended");
  }
}
