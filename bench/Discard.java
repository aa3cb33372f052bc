import java.time.Duration;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** Discard BROKERS TOPIC COUNT: reads so many messages, looks at none, and prints the seconds it took. */
public class Discard {
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", arguments[0],
                "auto.offset.reset", "earliest",
                "isolation.level", "read_committed",
                "max.poll.records", 10_000,
                "receive.buffer.bytes", -1);
        var bytes = new ByteBufferDeserializer();
        try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
            var partitions = consumer.partitionsFor(arguments[1]).stream()
                    .map(each -> new TopicPartition(each.topic(), each.partition()));
            consumer.assign(partitions.toList());
            long started = System.nanoTime();
            for (long left = Long.parseLong(arguments[2]); left > 0; ) {
                left -= consumer.poll(Duration.ofSeconds(1)).count();
            }
            System.out.println((System.nanoTime() - started) / 1e9);
        }
    }
}
